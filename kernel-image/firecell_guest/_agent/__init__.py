"""The agent, PID 1 of a sandbox. It runs kernels and commands, and serves the host's streams."""
