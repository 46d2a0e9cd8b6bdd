"""The server's side of a pipeline: its queues, its workers, and the models that they call."""
