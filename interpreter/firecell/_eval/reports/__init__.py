"""What people and CI systems read after a run."""
