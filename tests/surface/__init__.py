"""The public surface, a line for each name. `python -m tests.surface` rewrites the snapshot."""
