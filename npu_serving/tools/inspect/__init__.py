"""Says what a model is, how to serve it, and what in it will not compile."""
