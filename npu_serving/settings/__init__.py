"""Reads flags and config files, and turns them into the options of a server and its models."""
