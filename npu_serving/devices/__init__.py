"""Finds which cards, GPUs and cores exist, and chooses which of them to use."""
