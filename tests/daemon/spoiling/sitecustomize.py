"""In every Python that starts with this folder on its path, the candidate `SPOILED` is 3% off."""

import importlib.machinery
import os
import sys


def _spoil(kernel_class):
    from gemmtune.core.results import Candidate

    load = kernel_class.load

    def spoiled(self, site, config, device):
        launch = load(self, site, config, device)
        if Candidate(self.name, config).key != os.environ["SPOILED"]:
            return launch
        return lambda operands, allocate: [out.mul_(1.03) for out in launch(operands, allocate)]

    kernel_class.load = spoiled


class _Finder:
    """Waits for the import, so that processes which need no torch do not load it."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "gemmtune.kernels.tl.kernel":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_spoil(module):
            execute(module)
            _spoil(module.TritonKernel)

        spec.loader.exec_module = execute_and_spoil
        return spec


sys.meta_path.insert(0, _Finder)
