"""Decodes and encodes small requests in groups, when they differ only in their numbers.

Templates are learnt from a protocol's own decoder and encoder, and whatever fits no template goes
back to them. So no check is skipped, and every error still comes from one place.
"""
