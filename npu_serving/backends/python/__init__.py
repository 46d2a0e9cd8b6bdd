"""Implements Triton's Python backend in a worker. `runtime.python_worker` is the server's end."""
