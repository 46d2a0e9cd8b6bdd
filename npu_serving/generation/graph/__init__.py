"""Builds ONNX graphs from a checkpoint, and compiles them for a card."""
