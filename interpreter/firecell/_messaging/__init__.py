"""Jupyter's messages and WebSocket framings. There is no I/O here."""
