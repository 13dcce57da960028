"""Running ranks as processes on this machine, which all end by a deadline."""
