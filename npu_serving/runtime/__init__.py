"""Runs model instances in threads or supervised processes, and moves tensors to them."""
