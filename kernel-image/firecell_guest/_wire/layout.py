"""The folders of a sandbox: those that it can write in, and those of its own Python packages."""

from collections.abc import Container

HOME = "/home/user"
# Code written for other interpreters leaves its results in these. They are watched and exported, as the home is.
WORK_FOLDERS = ("/workspace", "/mnt/data")
# It holds installed packages and the settings that a kernel starts with.
CACHE = "/var/cache"
SHARED_MEMORY = "/dev/shm"
SCRATCH_FOLDERS = ("/tmp", SHARED_MEMORY, CACHE)
WRITABLE_FOLDERS = (HOME, *WORK_FOLDERS, *SCRATCH_FOLDERS)

# The sandbox's `python`: a read-only virtual environment that lays PREFIX over the image's packages.
ENVIRONMENT = "/opt/firecell/user-python"
STARTUP = f"{ENVIRONMENT}/startup"
# On the sandbox's own storage, so that it counts as disk and is in snapshots, and outside the home, which is watched.
PREFIX = "/var/cache/packages"


def name_for_root(taken: Container[str]) -> str:
    """Name the folder that stands for `/` among the home's files, in an export or on a client's disk."""
    name = "_root"
    while name in taken:
        name = f"_{name}"
    return name
