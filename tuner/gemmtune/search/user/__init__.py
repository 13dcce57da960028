"""What the search does differently for a user's kernel."""
