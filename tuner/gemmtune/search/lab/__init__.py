"""Tools for maintainers: recording spaces, replaying the search, fitting and pretuning."""
