"""The code that runs inside a sandbox, and the small programs that supervise and confine it on the host.

Nothing here is public, and nothing here imports the host's packages.
"""
