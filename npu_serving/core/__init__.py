"""Holds what every layer shares: tensors, requests, model specs and errors."""
