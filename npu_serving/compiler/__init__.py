"""Converts Paddle models to ONNX, compiles ONNX to `.om`, and caches the results."""
