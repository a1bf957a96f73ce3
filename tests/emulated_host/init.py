#!/opt/python/bin/python
"""PID 1 of the emulated host. It runs the command that came with it and tells the outcome."""

if __import__("os").getpid() != 1:
    raise SystemExit("this mounts over the system's folders, so it runs only as PID 1 of the emulated host")

import ctypes
import os
import subprocess

SOURCES = ["/srv/project/gateway", "/srv/project/interpreter", "/srv/project/kernel-image", "/srv/site-packages"]
MS_BIND = 0x1000


def mount(source, target, kind, flags=0):
    if ctypes.CDLL(None, use_errno=True).mount(source.encode(), target.encode(), kind.encode(), flags, None):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


mount("proc", "/proc", "proc")
mount("sysfs", "/sys", "sysfs")
mount("cgroup2", "/sys/fs/cgroup", "cgroup2")
mount("/dev/vdc", "/srv", "ext4")
mount("/srv/tmp", "/tmp", "none", MS_BIND)
mount("/srv/programs", "/usr/local/sbin", "none", MS_BIND)
os.mkdir("/dev/shm")
os.mkdir("/dev/pts")
os.symlink("/proc/self/fd", "/dev/fd")
os.environ.update(
    PATH="/opt/python/bin:/usr/sbin:/usr/bin",
    LANG="C.UTF-8",
    TERM="dumb",
    HOME="/srv/home",
    # On the image's mount, so that the tests can link to it.
    TMPDIR="/srv/tmp",
    FIRECELL_FIRECRACKER_DIR="/srv/firecracker",
    FIRECELL_TEST_RELEASE="/srv/release",
    PYTHONPATH=":".join(SOURCES),
)
loopback = "from firecell_guest._system.guest_setup import bring_up_loopback; bring_up_loopback()"
subprocess.run(["python", "-c", loopback], check=True)
subprocess.run(["modprobe", "kvm_amd"], check=True)
command = subprocess.Popen(["bash", "-e", "/opt/firecell/command"], cwd="/srv/project")
# Orphans become this process's children, and the tests count those that are left.
while (ended := os.wait())[0] != command.pid:
    pass
print(f"\nThe emulated host's command exited with {os.waitstatus_to_exitcode(ended[1])}", flush=True)
input()
