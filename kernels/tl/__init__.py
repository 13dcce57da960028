"""The Triton family. Only the modules under `device` import Triton when they are imported."""
