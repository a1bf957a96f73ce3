"""Further releases of Firecracker, made from the one that the tests have."""

from pathlib import Path

from firecell._backends.firecracker.release import PROGRAMS, SETTING, Releases
from support import IMAGE_DATA_DIR


def another_firecracker(folder):
    """Return the setting for a copy of the real programs that tells another patch number."""
    release = Releases(IMAGE_DATA_DIR).in_use()
    other = release.version._replace(patch=9)
    folder.mkdir()
    for name in PROGRAMS:
        program = getattr(release, name).read_bytes()
        (folder / name).write_bytes(program.replace(str(release.version).encode(), str(other).encode()))
        (folder / name).chmod(0o755)
    return {SETTING: str(folder)}


def write_scripts(folder, version, of_jailer=None):
    """Write a release that tells its version and does nothing else."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, told in zip(PROGRAMS, (version, of_jailer or version), strict=True):
        (folder / name).write_bytes(script_of(told))
        (folder / name).chmod(0o755)
    return folder


def script_of(version):
    return f"#!/bin/sh\necho 'Firecracker v{version}'\n".encode()


def runs_the_usual_release(vmm):
    return Path(f"/proc/{vmm.pid}/exe").read_bytes() == Releases(IMAGE_DATA_DIR).in_use().firecracker.read_bytes()
