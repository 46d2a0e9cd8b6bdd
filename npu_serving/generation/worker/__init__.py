"""Runs a language model in a worker process, and chooses each next token."""
