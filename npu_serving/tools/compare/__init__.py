"""Compares two engines or precisions on the same inputs."""
