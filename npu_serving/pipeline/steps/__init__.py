"""Runs pipelines that need no code: built-in steps, listed in a YAML file."""
