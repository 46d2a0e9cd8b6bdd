"""The OpenAPI document of the HTTP routes: a YAML file for each protocol, and their assembly."""
