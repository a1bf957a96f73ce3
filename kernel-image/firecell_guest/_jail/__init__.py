"""The `process` backend's machinery, from the outside in.

custodian   watches the owner, and holds the machines that are to outlive it
└ warden      outside every sandbox; ends all below it at the custodian's word or end, and removes what they left
  └ init        PID 1 of the template's namespace, in the read-only root
    └ template    the warm interpreter, which forks once for each sandbox
      └ agent       PID 1 of one sandbox, confined
        └ kernel
"""
