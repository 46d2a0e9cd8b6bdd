"""Implements Paddle Serving's PipelineService, over gRPC and HTTP."""
