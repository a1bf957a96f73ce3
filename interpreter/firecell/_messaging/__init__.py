"""Whole Jupyter messages and their WebSocket framings, with no I/O."""
