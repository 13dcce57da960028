"""Code that runs on the GPU, or in Triton's interpreter."""
