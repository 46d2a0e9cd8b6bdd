"""Which models are live, and on which engines and devices."""
