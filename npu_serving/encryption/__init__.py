"""Encrypted models: our own format, Paddle Serving's, and opening either in memory."""
