"""The agent's commands and terminals."""
