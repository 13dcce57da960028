"""The `torch.compile` backend: Inductor, with its GEMMs replaced by gemmtune's ops."""
