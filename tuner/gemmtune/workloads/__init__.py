"""Turns models, problem files and recorded loads into tasks and inputs."""
