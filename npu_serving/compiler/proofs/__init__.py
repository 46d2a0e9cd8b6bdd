"""Proves from a model's graph that batching or padding cannot change its answers."""
