"""Serves HTTP/1.1, gRPC and brpc connections. They carry bytes, and know nothing of tensors."""
