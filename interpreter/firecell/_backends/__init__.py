"""The ways to isolate code, and the choice among them. No backend knows what a cell is."""
