"""Paddle to ONNX to `.om`, and the cache that keeps the results."""
