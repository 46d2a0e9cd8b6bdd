"""Runs the steps before and after an encoder that embed a text, as sentence-transformers does."""
