"""A model repository on disk, and keeping the loaded models in step with it."""
