"""The typed models, which validate requests and guests' reports and generate the OpenAPI document."""
