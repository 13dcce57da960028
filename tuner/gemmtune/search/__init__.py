"""Finding a problem's fastest correct kernel. `tuner.Tuner` is the way in."""
