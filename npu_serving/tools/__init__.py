"""Does the work of `bench`, `compare`, `convert`, `doctor`, `inspect` and `selftest`."""
