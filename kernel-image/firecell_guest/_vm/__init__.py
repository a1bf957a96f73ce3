"""The start of a microVM, from its first Python to the agent."""
