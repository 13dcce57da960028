"""What the workers' fork server imports first.

A worker's collector then never walks torch's objects, which would copy the pages that hold them.
"""

from gemmtune.core.collector import import_for_good

import_for_good("gemmtune.search.measure.worker")
