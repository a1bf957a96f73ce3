"""What a microVM boots: a guest kernel and a read-only root, built from a recipe and kept in the data directory."""
