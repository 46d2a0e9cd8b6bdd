"""Implements the OpenAI API: chat, completions, embeddings and the list of models."""
