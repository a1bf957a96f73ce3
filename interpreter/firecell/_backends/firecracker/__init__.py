"""The `firecracker` backend: a microVM for each sandbox, restored from a snapshot under the jailer."""
