"""Measuring the search itself: recorded spaces, replay, and the data that the ranking ships."""
