"""The programs that run on the host, outside every sandbox. Each backend has a module that the host starts.

shim          watches the owner, and holds the machines that are to outlive it
└ supervisor    ends all below it at the shim's word or end, and removes what they left
  └ ...           each Firecracker or runsc, or the `process` backend's init and template
"""
