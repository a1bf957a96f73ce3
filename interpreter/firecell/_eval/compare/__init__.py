"""Check a cell's outputs against those stored in its notebook, with no I/O."""
