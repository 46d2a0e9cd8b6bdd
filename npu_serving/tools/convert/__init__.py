"""Does the work of `npu-serving convert`, with a module for each kind of result."""
