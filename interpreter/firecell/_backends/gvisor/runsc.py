"""runsc's command lines and OCI spec. Paths are inside its jail, so that a checkpoint can be restored in any other."""

import functools
import json
from typing import NamedTuple

from firecell._backends.gvisor.disk import TEMPLATE_BYTES
from firecell._images.store import PYTHON_PREFIX
from firecell._models.machines import MachineSpec

PROGRAM, ROOT = "runsc", "root.erofs"
CODE = "code.tar"
CHECKPOINT_FOLDER = "checkpoint"
CHECKPOINT_FILES = ("checkpoint.img", "pages.img", "pages_meta.img")
STATE_FOLDER = "state"
SPEC_FILE = "config.json"
DATA_FOLDER = "data"
DISK_FOLDER = "disk"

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
_CAPABILITIES = ["CHOWN", "FOWNER", "SETGID", "SETUID", "SYS_ADMIN", "SYS_RESOURCE"]
# They are gVisor's own, and give nothing on the host.
_ALL_CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE NET_BIND_SERVICE
    NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN
    SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE
    MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE
""".split()  # noqa: SIM905
_START = f"tar -x -f - <&3 && exec {PYTHON_PREFIX}/bin/python -s -m firecell_guest._gvisor.init 3<&-"

# It takes the guest's code on descriptor 3.
BOOT = [*_RUNSC, "run", "--bundle=/", "--pass-fd=3:3", _CONTAINER]
RESTORE = [*_RUNSC, "restore", "--bundle=/", f"--image-path=/{CHECKPOINT_FOLDER}", _CONTAINER]


class Features(NamedTuple):
    """What is fixed when a sandbox boots. Each combination has a warm snapshot of its own."""

    has_data: bool = False
    has_disk: bool = False
    root: bool = False

    @classmethod
    def of(cls, spec: MachineSpec) -> "Features":
        return cls(bool(spec.data), spec.has_disk, spec.root)

    @property
    def has_file_server(self) -> bool:
        # Newer releases make a disk's file only if they start one.
        return self.has_data or self.has_disk


@functools.cache
def oci_spec(features: Features) -> str:
    annotations = {
        "dev.gvisor.spec.rootfs.type": "erofs",
        "dev.gvisor.spec.rootfs.source": f"/{ROOT}",
        "dev.gvisor.spec.rootfs.overlay": "",
    }
    mounts = [{"destination": "/opt/firecell", "type": "tmpfs", "options": ["mode=755"]}]
    capabilities = [*_CAPABILITIES, "SYS_CHROOT"] if features.has_data else _CAPABILITIES
    if features.has_file_server:
        # The guest moves data sources to /data.
        place = "/mnt" if features.has_data else "/opt/firecell/no-data"
        mounts.append({"destination": place, "type": "bind", "source": f"/{DATA_FOLDER}", "options": ["rbind", "ro"]})
    if features.has_disk:
        # With this hint the mount is a tmpfs, whose contents are in a file that runsc makes in the source.
        hint = {"source": f"/{DISK_FOLDER}", "type": "tmpfs", "share": "container", "options": f"size={TEMPLATE_BYTES}"}
        annotations |= {f"dev.gvisor.spec.mount.disk.{name}": value for name, value in hint.items()}
        mounts.append({"destination": "/run/storage", "type": "bind", "source": hint["source"], "options": ["nosuid"]})
    granted = [f"CAP_{name}" for name in (_ALL_CAPABILITIES if features.root else capabilities)]
    return json.dumps(
        {
            "ociVersion": "1.0.0",
            "root": {"path": "/tmp", "readonly": True},
            "annotations": annotations,
            "mounts": mounts,
            "process": {
                "user": {"uid": 0, "gid": 0},
                "cwd": "/opt/firecell",
                "args": ["/bin/sh", "-c", f"{_START} --writable-root" if features.root else _START],
                "env": ["PATH=/usr/bin", "PYTHONPATH=/opt/firecell", "LANG=C.UTF-8"],
                "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), granted),
                "noNewPrivileges": True,
            },
        }
    )


def checkpoint(folder: str) -> list[str]:
    return [*_RUNSC, "checkpoint", "--leave-running", "--compression=none", f"--image-path=/{folder}", _CONTAINER]
