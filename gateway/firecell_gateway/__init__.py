"""The HTTP server behind `firecell serve`. Its routes are public; nothing in this package is."""
