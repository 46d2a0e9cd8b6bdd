"""Reads a Hugging Face folder: its config, its weights and its adapters. No code in it runs."""
