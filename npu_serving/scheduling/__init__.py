"""Decides when and where requests run. Nothing here does I/O, and the clock is passed in."""
