"""Carry a kernel's variables and a sandbox's files to another sandbox, where a backend has no exact snapshots."""
