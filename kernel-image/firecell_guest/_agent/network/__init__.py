"""Connections out of a sandbox and into it. All go through streams that the host opens."""
