"""`sudo` without setuid, which gVisor lacks. The agent starts a monitor as root for each client that connects."""
