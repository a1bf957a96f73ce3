"""The typed models: they validate requests and what guests report, and they make the OpenAPI document."""
