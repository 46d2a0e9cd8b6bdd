"""The steps before and after an encoder that make a text a vector, as in sentence-transformers."""
