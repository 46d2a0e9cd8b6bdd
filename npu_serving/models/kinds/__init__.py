"""What runs behind a served model: a tensor backend, Python, or an ensemble."""
