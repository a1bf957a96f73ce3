"""Snapshots for a backend that cannot save a machine: a kernel's variables as pickles, and the files as archives."""
