"""Serves models by name and version: loads them, and checks and counts their requests."""
