"""The audit runs a sample of real requests again, and turns off a step that changes answers."""
