"""Tests a host's cards with small built-in models, by the same code that serves."""
