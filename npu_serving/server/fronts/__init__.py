"""Implements `--workers`: front ends hold clients' sockets, and relay calls to the main process.

Models, queues, sequences and metrics stay in that one process, so they are shared as they are.
"""
