"""Holds the kinds of model that a config can describe: tensor, Python, ensemble and language."""
