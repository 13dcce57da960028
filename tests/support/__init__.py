"""Code shared by tests, importable from worker processes too."""
