"""Sends the same generated requests to the real Triton and to our server, and compares answers."""
