"""Implements Paddle Serving's GeneralModelService, over brpc, gRPC and HTTP."""
