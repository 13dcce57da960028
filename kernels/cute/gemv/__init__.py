"""The expert layer for a few tokens, in two kernels that stream the weights into registers."""
