"""Runs the server: its sockets, its signals, and the routes that report on it."""
