"""Fuzzing our own parsers, in process. See docs/fuzzing.md."""
