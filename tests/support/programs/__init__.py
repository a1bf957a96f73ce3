"""Programs that tests start, on the host or in a sandbox."""
