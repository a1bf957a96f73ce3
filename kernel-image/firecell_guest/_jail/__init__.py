"""Confinement by Linux namespaces and seccomp, for the `process` backend's sandboxes and the steps of a build.

init        PID 1 of the template's namespace, in the read-only root; the supervisor's child
└ template    the warm interpreter, which forks once for each sandbox
  └ agent       PID 1 of one sandbox, confined
    └ kernel
"""
