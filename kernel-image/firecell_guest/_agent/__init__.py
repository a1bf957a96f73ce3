"""The agent: PID 1 of a sandbox, the same on every backend."""
