"""Encrypts models, and decrypts them in memory, in our format and Paddle Serving's."""
