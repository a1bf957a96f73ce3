"""Kernels for other languages than Python, from the image's kernelspecs. It is imported when one is asked for."""
