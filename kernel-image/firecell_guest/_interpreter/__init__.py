"""The state of the warm Python interpreter, which kernels, scripts and snapshots all depend on."""
