"""Images: built in layers from recipes, packed for each backend, and kept in the data directory."""
