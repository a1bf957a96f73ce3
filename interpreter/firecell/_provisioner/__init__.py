"""Sandboxed kernels that Jupyter clients start from a kernelspec, as they start local ones.

A keeper process holds one client's sandboxes, and gives each the ZeroMQ endpoints of a kernel. The provisioner and the
kernelspec's `argv` are two ways to hold a line to it. The sandbox ends when that line does.
"""
