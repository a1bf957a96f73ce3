"""Each sandbox runs on gVisor's user-space kernel, restored from a checkpoint of a warm Jupyter kernel."""
