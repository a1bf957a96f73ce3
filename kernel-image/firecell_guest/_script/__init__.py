"""Run a script as `python` does, in a fork of the kernel, which relays what it displays."""
