"""Running machines and their kernels."""
