"""The `gvisor` backend: each sandbox runs on gVisor's user-space kernel, restored from a warm snapshot."""
