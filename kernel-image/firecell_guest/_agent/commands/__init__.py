"""The agent's commands, terminals and watches on folders."""
