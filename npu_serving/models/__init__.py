"""Models by name and version, as clients see them: checked, counted, loaded and replaced."""
