"""Linux itself: system calls, /proc, mounts, paths and the user's account."""
