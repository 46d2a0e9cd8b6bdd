"""OpenTelemetry traces of requests. Only `sdk.py` imports the optional SDK."""
