"""Saving a kernel's variables without putting the kernel at risk.

A fork, the saver, pickles them, so that a crash, a hang or a lack of memory costs only the variable that it was at.
But a fork must copy each page on which pickling counts a reference, and lacks Polars' threads. What fails for those
reasons is tried again in the kernel itself, under a limit that turns a lack of memory into an exception.
"""
