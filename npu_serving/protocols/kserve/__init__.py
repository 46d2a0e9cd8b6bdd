"""Implements the KServe v2 protocol with Triton's extensions, over HTTP and gRPC."""
