"""Data sources. Each is copied into an immutable version, which any number of sandboxes mount."""
