"""E2B's API: a thin translation to the library."""
