"""Implements the client's side of brpc, HTTP and gRPC: bytes in and out, with no socket."""
