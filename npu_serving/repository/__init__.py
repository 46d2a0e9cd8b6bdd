"""Reads a model repository on disk, and keeps the loaded models in step with it."""
