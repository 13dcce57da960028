"""The expert layer as serving engines call it, and what their adapters share."""
