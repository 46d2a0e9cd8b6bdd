"""Translates each protocol's messages to requests and back. Each has one package."""
