"""Data sources. Each is copied once into an edition that never changes, which any number of sandboxes mount."""
