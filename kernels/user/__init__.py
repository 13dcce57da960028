"""Users' own Triton kernels."""
