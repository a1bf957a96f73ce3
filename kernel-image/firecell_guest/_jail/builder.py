"""One command of an image's build, on a stack of layers. The host starts it in new mount and PID namespaces."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from firecell_guest._jail import seccomp
from firecell_guest._jail.rootfs import DEVICES, mount_layers
from firecell_guest._system import linux
from firecell_guest._system.guest_setup import DEVICE_LINKS, bind_into

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID: what a package manager needs of root.
_CAPABILITIES = (0, 1, 3, 4, 5, 6, 7)
_MOUNT_FLAGS = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
# With those three off, an upper folder is a layer that stands alone. The host puts it on the disk once, as a whole.
_LAYER_OPTIONS = "index=off,metacopy=off,redirect_dir=off,volatile"


def main() -> None:
    """Run the plan's command: the image's, whose changes go to `upper`, or else the host's, which only reads."""
    if os.getpid() != 1:
        raise SystemExit("this mounts over folders, so it runs only as PID 1 of its own namespaces")
    plan = json.loads(Path(sys.argv[1]).read_text())
    if "upper" in plan:
        options = f",upperdir={plan['upper']},workdir={plan['work']},{_LAYER_OPTIONS}"
        mount_layers(plan["folder"], plan["layers"], plan["root"], options)
        _enter(plan)
        # The command could undo the signal that ends PID 1, and so all the rest, when firecell ends.
        if command := os.fork():
            _exit_with(command)
    else:
        mount_layers(plan["folder"], plan["layers"], plan["root"])
    # A program inherits the signals that Python ignores.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(plan["command"][0], plan["command"], plan["environment"])
    except OSError as error:
        raise SystemExit(f"cannot run {plan['command'][0]}: {error.strerror}") from None


def _enter(plan: dict[str, Any]) -> None:
    """Confine this process to the stack. The host's top layer has each mount point, so no link can divert one."""
    root, seccomp_filter = plan["root"], seccomp.compile_filter()
    last_capability = int(Path("/proc/sys/kernel/cap_last_cap").read_text())
    linux.mount("tmpfs", f"{root}/dev", "tmpfs", _MOUNT_FLAGS, "mode=755,size=64m")
    for name, target in DEVICE_LINKS.items():
        os.symlink(target, f"{root}/dev/{name}")
    os.mkdir(f"{root}/dev/shm")
    os.chmod(f"{root}/dev/shm", 0o1777)
    linux.mount("proc", f"{root}/proc", "proc", _MOUNT_FLAGS | linux.MS_RDONLY)
    for inside, outside in plan["scratch"].items():
        linux.bind(outside, root + inside)
    # Root owns the files of the host's that stay in reach: the devices, and this Python by way of /proc/self/exe.
    writable = linux.clone_tree(root)
    linux.make_read_only("/")
    linux.attach_tree(writable, root)
    for name in DEVICES:
        bind_into(f"/dev/{name}", f"{root}/dev/{name}")
    linux.pivot_root(root)
    os.dup2(os.open("/dev/null", os.O_RDONLY), 0)
    linux.keep_only_descriptors([])
    os.setsid()
    for capability in {*range(last_capability + 1)}.difference(_CAPABILITIES):
        linux.prctl(linux.PR_CAPBSET_DROP, capability)
    linux.set_capabilities(sum(1 << capability for capability in _CAPABILITIES))
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    seccomp.install(seccomp_filter)


def _exit_with(command: int) -> NoReturn:
    while (ended := os.wait())[0] != command:
        pass
    os._exit(1 if ended[1] else 0)


if __name__ == "__main__":
    main()
