"""The client of the agent, which is PID 1 of each sandbox."""
