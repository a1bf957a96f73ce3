"""Jupyter clients of a kernel: their messages, the routing of those, and the sanitizing of output."""
