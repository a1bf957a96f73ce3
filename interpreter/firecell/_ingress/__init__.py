"""Ingress: HTTP and WebSockets from a client or a browser to a server in a sandbox."""
