"""The quick way for small requests that differ from the last only in their numbers.

A protocol's own decoder and encoder teach it, and whatever does not fit what they taught goes
back to them. So no check is skipped, and every error still comes from one place.
"""
