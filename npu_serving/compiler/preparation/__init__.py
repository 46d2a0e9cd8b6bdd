"""The one step that prepares an ONNX graph for `atc`: rewriting it, and cutting off its tail."""
