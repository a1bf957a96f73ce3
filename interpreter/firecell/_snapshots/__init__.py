"""Saving an instance, and starting one from what was saved."""
