"""The kernel: ipykernel, split so that all but its sockets and threads is ready before a fork."""
