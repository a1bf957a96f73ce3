"""One sandbox: its state, locks and lifecycle, and all that clients can ask of it."""
