"""Reads and checks Triton's `config.pbtxt`."""
