"""The library family: cuBLAS or ATen, then one generated epilogue kernel."""
