"""Ranks as processes on this machine, with a deadline and no survivors."""
