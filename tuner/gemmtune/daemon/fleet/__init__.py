"""Where tuning runs: worker processes on this machine's GPUs, or on a Ray cluster's."""
