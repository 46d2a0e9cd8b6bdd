"""Implements Triton's Python backend in a worker. `runtime.python_worker` is the server's end.

The worker may run in a model's own environment. So this package, and what it imports from `core`,
needs only Python 3.8 and NumPy.
"""
