"""The ways to isolate code. A backend starts, dials, measures and kills machines, and knows nothing of cells."""
