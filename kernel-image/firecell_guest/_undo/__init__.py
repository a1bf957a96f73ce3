"""Exact undo within one sandbox: frozen forks of a kernel, and what a fork alone does not bring back."""
