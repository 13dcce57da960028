"""The CuTe DSL kernels for Hopper."""
