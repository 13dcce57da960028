"""The expert layer: `moe` and `grouped_moe`."""
