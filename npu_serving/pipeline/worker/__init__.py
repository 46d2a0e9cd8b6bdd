"""Runs inside an op worker, which is the only place where users' hooks run."""
