"""The start of a gVisor sandbox, from its first Python to the agent."""
