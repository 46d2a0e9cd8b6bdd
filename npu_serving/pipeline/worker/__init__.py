"""The inside of an op worker: the only place where users' hooks run."""
