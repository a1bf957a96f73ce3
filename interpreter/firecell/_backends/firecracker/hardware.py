"""What is fixed when a microVM boots, and so what its warm snapshot holds and depends on."""

import functools
import hashlib
import json
import math
import os
from typing import NamedTuple

from firecell._backends import guest, host, images
from firecell._backends.firecracker.data_drives import SPARE_DRIVES
from firecell._errors import InvalidRequest
from firecell._images import store
from firecell._models.machines import MachineSpec

CODE_DRIVE, DISK = "code.tar", "disk"
VSOCK_SOCKET = "door.sock"
AGENT_PORT = 1024

_DEFAULT_VCPUS, _MAX_VCPUS = 2, 32
# For the guest's kernel, with 64 bytes for each page, and for the warm interpreter. Neither counts against the limit.
_OWN_MEMORY_MB, _OWN_MEMORY_SHARE = 256, 32
_ROOT_MEMORY_STEP_MB = 64
_BOOT_ARGUMENTS = (
    "console=ttyS0 quiet reboot=k panic=-1 pci=off i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce "
    # A huge page would copy 2 MiB of the shared snapshot for the first byte that is written.
    "transparent_hugepage=never "
    # After a restore, the guest's clock can leap by the snapshot's age.
    "nosoftlockup rcupdate.rcu_cpu_stall_suppress=1"
)
STATE, MEMORY = "state", "memory"
# With the drives, which Firecracker opens again on each restore.
SNAPSHOT_FILES = (STATE, MEMORY, store.ROOT, CODE_DRIVE)

_CACHE_FORMAT = 1


def _ram_mb(limit_mb: int) -> int:
    return limit_mb + limit_mb // _OWN_MEMORY_SHARE + _OWN_MEMORY_MB


class Hardware(NamedTuple):
    vcpus: int
    ram_mb: int
    has_spare_drives: bool = False
    has_disk: bool = False
    has_root: bool = False

    @classmethod
    def of(cls, spec: MachineSpec) -> "Hardware":
        vcpus = min(math.ceil(spec.cpus or _DEFAULT_VCPUS), _MAX_VCPUS, len(os.sched_getaffinity(0)))
        needed_mb = _ram_mb(spec.memory_mb)
        if needed_mb > host.memory_mb():
            raise InvalidRequest(
                f"a sandbox whose `limits.memory_mb` is {spec.memory_mb} needs a microVM of {needed_mb} MiB, "
                f"and this host has {host.memory_mb()}"
            )
        # Each size costs a snapshot, so limits share the next power of two. The guest holds the exact one.
        size_mb = 1 << (spec.memory_mb - 1).bit_length()
        if spec.root:
            # Root can lift the guest's limit, which leaves the RAM to hold it.
            size_mb = math.ceil(spec.memory_mb / _ROOT_MEMORY_STEP_MB) * _ROOT_MEMORY_STEP_MB
        return cls(vcpus, min(_ram_mb(size_mb), host.memory_mb()), bool(spec.data), spec.has_disk, spec.root)

    def requests(self) -> list[tuple[str, dict[str, object]]]:
        """Return the API calls that boot it. Paths are relative to the jail, so that a snapshot loads in any other."""
        boot = {"kernel_image_path": store.KERNEL, "initrd_path": store.INITRAMFS, "boot_args": _BOOT_ARGUMENTS}
        drives = {"root": store.ROOT, "code": CODE_DRIVE}
        drives |= {name: name for name in SPARE_DRIVES if self.has_spare_drives}
        drives |= {DISK: DISK} if self.has_disk else {}
        return [
            ("/machine-config", {"vcpu_count": self.vcpus, "mem_size_mib": self.ram_mb}),
            ("/boot-source", {**boot}),
            *(
                (
                    f"/drives/{name}",
                    {"drive_id": name, "path_on_host": path, "is_root_device": False, "is_read_only": name != DISK},
                )
                for name, path in drives.items()
            ),
            ("/vsock", {"guest_cid": 3, "uds_path": VSOCK_SOCKET}),
            ("/actions", {"action_type": "InstanceStart"}),
        ]

    def code_drive(self, manifest: store.ImageManifest | None = None) -> bytes:
        plan = {"port": AGENT_PORT, "environment": images.environment(manifest, self.vcpus)}
        plan |= {"has_spare_drives": self.has_spare_drives, "has_root": self.has_root}
        plan["drives_before_disk"] = len(SPARE_DRIVES) * self.has_spare_drives if self.has_disk else None
        init = (guest.GUEST_PACKAGE / "_vm/init.sh").read_bytes()
        return guest.code_archive(plan, init=init, **images.guest_files(manifest))


def snapshot_key(firecracker_digest: str, image: store.Image, hardware: Hardware, code_drive: bytes) -> str:
    inputs = [_CACHE_FORMAT, firecracker_digest, host.cpu(), os.uname().release, os.uname().version, image.stamp()]
    return _digest(json.dumps([*inputs, hardware.requests()]), code_drive)


@functools.lru_cache(32)
def _digest(inputs: str, code_drive: bytes) -> str:
    """Hash a snapshot's inputs. It is cached, since each start asks for it and the drive has a megabyte."""
    return hashlib.sha256(inputs.encode() + code_drive).hexdigest()[:32]
