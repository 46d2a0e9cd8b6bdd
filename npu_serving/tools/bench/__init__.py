"""Puts load on a running server, and searches for a model's best settings."""
