"""Finds why a host's cards do not work, and writes a `docker run` line or a bug report."""
