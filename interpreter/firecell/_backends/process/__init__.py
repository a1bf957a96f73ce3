"""The `process` backend: forks of a warm interpreter, in namespaces, under seccomp, with no capabilities."""
