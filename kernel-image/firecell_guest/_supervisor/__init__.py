"""The processes that run on the host, outside every sandbox: the shim and each backend's supervisor."""
