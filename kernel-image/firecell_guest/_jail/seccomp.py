"""The system calls that a sandbox may make. Any other fails, and a call for another architecture kills the caller."""

import ctypes
import errno
import os
import socket
import struct

from firecell_guest._system import linux

_ALLOWED = {
    "files": """
        access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat faccessat2 fadvise64
        fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fdatasync fgetxattr flistxattr flock
        fremovexattr fsetxattr fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64 getxattr ioctl lchown
        lgetxattr link linkat listxattr llistxattr lremovexattr lseek lsetxattr lstat mkdir mkdirat mknod mknodat
        newfstatat open openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64 pwritev pwritev2 read readahead
        readlink readlinkat readv removexattr rename renameat renameat2 rmdir sendfile setxattr splice stat statfs
        statx symlink symlinkat sync_file_range tee truncate umask unlink unlinkat utime utimensat utimes write writev
    """,
    "waiting": """
        alarm clock_getres clock_gettime clock_nanosleep epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2
        epoll_wait eventfd eventfd2 futex getitimer gettimeofday inotify_add_watch inotify_init inotify_init1
        inotify_rm_watch nanosleep pause poll ppoll pselect6 restart_syscall select setitimer time timer_create
        timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime timerfd_settime
    """,
    "memory": """
        brk get_mempolicy madvise membarrier memfd_create mincore mlock mlock2 mlockall mmap mprotect mremap msync
        munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect semctl semget semop semtimedop shmat shmctl shmdt
        shmget
    """,
    "processes": """
        arch_prctl capget capset execve execveat exit exit_group fork get_robust_list getcpu getegid geteuid getgid
        getgroups getpgid getpgrp getpid getppid getpriority getrandom getresgid getresuid getrlimit getrusage getsid
        gettid getuid ioprio_get pidfd_open prctl rseq sched_get_priority_max sched_get_priority_min sched_getaffinity
        sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setparam
        sched_setscheduler sched_yield seccomp set_robust_list set_tid_address setfsgid setfsuid setgid setgroups
        setpgid setpriority setregid setresgid setresuid setreuid setrlimit setsid setuid sysinfo times uname vfork
        wait4 waitid
    """,
    "signals": """
        kill pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo rt_sigreturn rt_sigsuspend
        rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4 tgkill tkill
    """,
    "sockets": """
        accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg sendmmsg
        sendmsg sendto setsockopt shutdown
    """,
}
# Unlisted calls get ENOSYS, on which libraries fall back (clone3 to clone, io_uring to epoll). These get EPERM.
_FORBIDDEN = """
    add_key bpf chroot keyctl mount perf_event_open pivot_root process_vm_readv process_vm_writev ptrace request_key
    sethostname setns umount2 unshare userfaultfd
"""
_NEW_NAMESPACE_FLAGS = 0x7E020000
# Families that a network namespace contains. Others, vsock among them, reach past it.
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
# A lease on one of the host's files would hold up whoever opens it next. It is the only command with just this bit.
_F_SETLEASE_BIT = 10

_ALLOW = 0x7FFF0000
_ERRNO = 0x00050000
_KILL_PROCESS = 0x80000000
_ATTRIBUTE_BAD_ARCHITECTURE = 2
_EQUAL, _MASKED_EQUAL = 4, 7
_UNKNOWN_NAME = -1
_MODE_FILTER = 2
_INSTRUCTION_BYTES = 8

# An argument's position, a comparison, and its two operands.
_Condition = tuple[int, int, int, int]


def _rules() -> list[tuple[int, str, list[_Condition]]]:
    rules: list[tuple[int, str, list[_Condition]]] = []
    rules += [(_ALLOW, name, []) for name in " ".join(_ALLOWED.values()).split()]
    rules += [(_ERRNO | errno.EPERM, name, []) for name in _FORBIDDEN.split()]
    rules += [(_ALLOW, "socket", [(0, _EQUAL, family, 0)]) for family in _FAMILIES]
    rules += [(_ALLOW, "fcntl", [(1, _MASKED_EQUAL, 1 << bit, 1 << bit)]) for bit in range(_F_SETLEASE_BIT)]
    return [
        *rules,
        (_ALLOW, "fcntl", [(1, _MASKED_EQUAL, 1 << _F_SETLEASE_BIT, 0)]),
        (_ALLOW, "socket", [(0, _EQUAL, socket.AF_NETLINK, 0), (2, _EQUAL, socket.NETLINK_ROUTE, 0)]),
        (_ALLOW, "socketpair", [(0, _EQUAL, socket.AF_UNIX, 0)]),
        (_ALLOW, "clone", [(0, _MASKED_EQUAL, _NEW_NAMESPACE_FLAGS, 0)]),
        # A process may read any limits, but set only its own: the agent has the same uid.
        (_ALLOW, "prlimit64", [(0, _EQUAL, 0, 0)]),
        (_ALLOW, "prlimit64", [(2, _EQUAL, 0, 0)]),
    ]


def compile_filter(can_kill_process: bool = True) -> bytes:
    """Have libseccomp turn the rules into a BPF program for this architecture. gVisor can kill only the thread."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_ERRNO | errno.ENOSYS))
    if can_kill_process:
        _check(library.seccomp_attr_set(context, _ATTRIBUTE_BAD_ARCHITECTURE, ctypes.c_uint32(_KILL_PROCESS)))
    for action, name, conditions in _rules():
        number = library.seccomp_syscall_resolve_name(name.encode())
        if number != _UNKNOWN_NAME:
            packed = b"".join(struct.pack("IIQQ", *condition) for condition in conditions)
            _check(library.seccomp_rule_add_array(context, action, number, len(conditions), packed))
    with open(linux.memfd_create("seccomp"), "rb") as program:
        _check(library.seccomp_export_bpf(context, program.fileno()))
        library.seccomp_release(context)
        program.seek(0)
        return program.read()


def install(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // _INSTRUCTION_BYTES, ctypes.addressof(instructions))
    pinned = ctypes.create_string_buffer(header)
    linux.prctl(linux.PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(pinned))


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, f"libseccomp: {os.strerror(-result)}")
