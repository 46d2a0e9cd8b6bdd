"""Prepares an ONNX graph for `atc`: rewrites its nodes, and cuts off a tail for the host."""
