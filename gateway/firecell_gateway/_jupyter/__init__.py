"""Jupyter's kernel API, as `jupyter lab --gateway-url` and other clients of a kernel gateway speak it."""
