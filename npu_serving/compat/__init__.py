"""Lets a script written for Paddle Serving run unchanged, under `npu-serving run` alone."""
