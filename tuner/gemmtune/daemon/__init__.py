"""The daemon: scheduling, the HTTP API and its client, reports and metrics."""
