"""Describes the HTTP routes in OpenAPI, with one YAML file for each protocol."""
