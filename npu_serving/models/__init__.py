"""Serves models by name and version: loads and replaces them, and checks and counts their requests."""
