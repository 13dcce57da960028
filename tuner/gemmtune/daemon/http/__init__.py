"""The daemon's HTTP server and routes."""
