"""Starting kernels, and forwarding their messages to the host."""
