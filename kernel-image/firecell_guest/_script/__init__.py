"""Running a script as `python` does, in a fork of the kernel. The kernel publishes what it displays."""
