"""Results as plain text, for a terminal or a language model. `Execution.to_text` is implemented here."""
