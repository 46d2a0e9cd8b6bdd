"""Implements the `npu-serving` command, with one module for each subcommand."""
