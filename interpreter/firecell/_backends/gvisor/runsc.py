"""runsc's command lines and OCI spec. Paths are inside its jail, so that a checkpoint can be restored in any other."""

import json

from firecell._images.store import PYTHON_PREFIX

PROGRAM, ROOT = "runsc", "root.erofs"
CODE = "code.tar"
CHECKPOINT_FOLDER = "checkpoint"
CHECKPOINT_FILES = ("checkpoint.img", "pages.img", "pages_meta.img")
STATE_FOLDER = "state"
SPEC_FILE = "config.json"
DATA_FOLDER = "data"

_CONTAINER = "sandbox"
_RUNSC = [
    f"/{PROGRAM}",
    f"--root=/{STATE_FOLDER}",
    "--platform=systrap",
    "--network=none",
    # With an EROFS root and no bind mount there is no file server, and the sandbox may open nothing on the host.
    "--directfs=false",
    "--overlay2=none",
    # Only data sources are mounted. They never change, so gVisor may remember what it has seen of them.
    "--file-access-mounts=exclusive",
    "--ignore-cgroups",
]
_CAPABILITIES = ["CAP_CHOWN", "CAP_FOWNER", "CAP_SETGID", "CAP_SETUID", "CAP_SYS_ADMIN", "CAP_SYS_RESOURCE"]
_START = f"tar -x -f - <&3 && exec {PYTHON_PREFIX}/bin/python -s -m firecell_guest._gvisor.init 3<&-"

SPEC = json.dumps(
    {
        "ociVersion": "1.0.0",
        "root": {"path": "/tmp", "readonly": True},
        "annotations": {
            "dev.gvisor.spec.rootfs.type": "erofs",
            "dev.gvisor.spec.rootfs.source": f"/{ROOT}",
            "dev.gvisor.spec.rootfs.overlay": "",
        },
        "mounts": [{"destination": "/opt/firecell", "type": "tmpfs", "options": ["mode=755"]}],
        "process": {
            "user": {"uid": 0, "gid": 0},
            "cwd": "/opt/firecell",
            "args": ["/bin/sh", "-c", _START],
            "env": ["PATH=/usr/bin", "PYTHONPATH=/opt/firecell", "LANG=C.UTF-8"],
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
            "noNewPrivileges": True,
        },
    }
)
# It takes the guest's code on descriptor 3.
BOOT = [*_RUNSC, "run", "--bundle=/", "--pass-fd=3:3", _CONTAINER]
RESTORE = [*_RUNSC, "restore", "--bundle=/", f"--image-path=/{CHECKPOINT_FOLDER}", _CONTAINER]


def spec_with_data() -> str:
    """Return the OCI spec with a mount for data sources, which the guest moves to /data.

    A checkpoint fixes its mounts, so these sandboxes have a warm snapshot of their own.
    """
    spec = json.loads(SPEC)
    mount = {"destination": "/mnt", "type": "bind", "source": f"/{DATA_FOLDER}", "options": ["rbind", "ro"]}
    spec["mounts"].append(mount)
    for capabilities in spec["process"]["capabilities"].values():
        capabilities.append("CAP_SYS_CHROOT")
    return json.dumps(spec)


def checkpoint(folder: str) -> list[str]:
    return [*_RUNSC, "checkpoint", "--leave-running", "--compression=none", f"--image-path=/{folder}", _CONTAINER]
