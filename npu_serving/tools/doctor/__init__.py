"""Why the cards do not work, and how to make them: checks, a `docker run` line, a bug report."""
