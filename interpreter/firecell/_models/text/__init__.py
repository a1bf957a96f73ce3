"""Results as plain text, for a terminal or for a model's context."""
