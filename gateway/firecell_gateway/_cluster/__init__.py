"""`firecell serve --cluster`: gateways that pass each request on, and workers that are each one machine's gateway."""
