"""Confinement by Linux namespaces and seccomp, for the `process` backend's sandboxes and the steps of a build."""
