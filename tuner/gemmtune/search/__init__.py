"""Finding a problem's fastest correct kernel. Start at `tuner.Tuner`."""
