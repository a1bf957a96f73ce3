"""The host's side of the two processes above a backend's machines.

The supervisor starts machines, and cleans up after them. Its parent, the shim, watches the owner (the gateway or the
embedding program), and keeps machines running from one owner to the next.
"""
