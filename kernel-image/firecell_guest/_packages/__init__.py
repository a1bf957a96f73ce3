"""A sandbox's own Python packages, which lie over the image's read-only ones."""
