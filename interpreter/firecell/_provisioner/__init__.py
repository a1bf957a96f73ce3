"""Sandboxed kernels that Jupyter clients start from a kernelspec, as they start local ones.

A daemon holds one client's sandboxes, and gives each the ZeroMQ endpoints of a kernel. The provisioner and the
kernelspec's `argv` are two ways to connect to it. A sandbox ends when its control connection does.
"""
