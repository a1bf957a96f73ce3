"""What microVMs and gVisor run: an image, built from a recipe and kept in the data directory."""
