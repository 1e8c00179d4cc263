"""Confines this process irreversibly: Landlock for files, and seccomp for everything else.

Both work without privileges, also under Docker's default profile.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import signal
import socket
import sys
import sysconfig
import termios
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from motionboard.worker.processes.gpus import list_device_nodes

_SYSTEM_PATHS = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache"),
    *("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/sys/devices/system"),
    *("/dev/null", "/dev/urandom"),
)
_GPU_SYSTEM_PATHS = (
    *("/usr/local/cuda", "/usr/local/nvidia", "/sys"),
    *("/proc/driver", "/proc/devices", "/proc/sys/vm/mmap_min_addr"),
)
_THREADS_DIRECTORY = Path("/proc/self/task")
_VISIBLE_HOME_ERROR = "it does not hide MOTIONBOARD_HOME, which is inside a library directory"
_OWN_PACKAGES = ("evaluator", "models", "worker")

_ALLOWED_SYSCALLS = """
    read readv pread64 write writev lseek close getdents64 dup dup2 dup3
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink
    readlinkat getcwd fadvise64 brk munmap mremap mprotect madvise futex membarrier rseq
    set_robust_list sched_yield sched_getaffinity sched_getparam sched_getscheduler getcpu
    get_mempolicy nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday times getrusage
    poll ppoll select pselect6 rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall
    getpid getppid gettid getuid geteuid getgid getegid getrlimit getrandom uname sysinfo
    exit exit_group
""".split()  # noqa: SIM905
# CUDA listens on a local socket. Without connect, accept and send, it is unusable.
_GPU_SYSCALLS = (
    *("bind", "listen", "setsockopt", "pipe2", "eventfd2", "mbind", "mlock"),
    *("memfd_create", "ftruncate"),
)
# Landlock restricts these to the writable directories.
_WRITING_SYSCALLS = """
    mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 ftruncate pwrite64 fsync fdatasync
    chdir fchdir umask pipe2
""".split()  # noqa: SIM905
# Landlock does not restrict these. They succeed without effect, so that `shutil.copy2` works.
_IGNORED_SYSCALLS = ("chmod", "fchmod", "fchmodat", "flock", "listxattr", "llistxattr")
# PR_GET_DUMPABLE, PR_SET_NAME, PR_GET_NAME, PR_CAPBSET_READ, the THP options and PR_SET_VMA.
_CODE_PRCTL_OPTIONS = (3, 15, 16, 23, 41, 42, 0x53564D41)
_PR_SET_PDEATHSIG = 1
_F_ADD_SEALS = 1033
_CLONE_THREAD = 0x10000
_MAX_FILE_BYTES = 2**20
_MAX_OPEN_FILES = 1024


def confine_process(
    readable: Iterable[Path],
    canary: Path | None,
    *,
    gpu: bool,
    writable: Sequence[Path] = (),
    max_file_bytes: int = 0,
) -> str | None:
    """Allow reading only `readable` and the libraries. Return an error message if that fails.

    `canary` is a file that must be unreadable afterwards. A process that runs code may also write
    files of up to `max_file_bytes` in the directories `writable`.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    max_file_bytes = max_file_bytes if writable else _MAX_FILE_BYTES
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    try:
        # Landlock binds only the calling thread, and those that it starts later.
        if len(list(_THREADS_DIRECTORY.iterdir())) > 1:
            return "a library started a thread that could not be confined"
        # Before Landlock, since the import runs a program to find its library.
        load_filter = _build_syscall_filter(gpu, runs_code=bool(writable))
        if writable:
            _limit_code_process()
        _restrict_files([*readable, *_list_library_paths()], writable, gpu)
        load_filter()
    except Exception as error:
        return f"Landlock or seccomp is missing: {error}"
    with suppress(OSError):
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM).close()
        return "it does not block the network"
    with suppress(PermissionError):
        if canary:
            canary.open("rb").close()
            return _VISIBLE_HOME_ERROR
    return None


def find_missing_support(home: Path) -> str | None:
    """Return why a child could not be confined, as far as that shows without starting one."""
    try:
        import pyseccomp  # noqa: F401
        from py_landlock import get_abi_version

        get_abi_version()
    except Exception as error:
        return f"Landlock or seccomp is missing: {error}"
    if any(home.resolve().is_relative_to(path.resolve()) for path in _list_library_paths()):
        return _VISIBLE_HOME_ERROR
    return None


def _limit_code_process() -> None:
    # Code can stop the thread of `exit_with_parent`, but not this signal.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    # When memory runs out, Linux then kills this process and not the worker.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    max_open_files = min(_MAX_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))


def _list_library_paths() -> list[Path]:
    """Return the library paths. Other `sys.path` entries may contain site data or credentials."""
    packages = [Path(p) for p in sys.path if Path(p).name in ("site-packages", "dist-packages")]
    specs = (find_spec(f"motionboard.{name}") for name in _OWN_PACKAGES)
    own_packages = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    python = [Path(sys.base_prefix, "lib"), Path(sysconfig.get_path("stdlib"))]
    return [*packages, *own_packages, *python, *map(Path, _SYSTEM_PATHS)]


def _restrict_files(readable: list[Path], writable: Sequence[Path], gpu: bool) -> None:
    from py_landlock import AccessFs, Landlock

    rules = Landlock(strict=False)
    for path in filter(Path.exists, readable + [Path(p) for p in _GPU_SYSTEM_PATHS if gpu]):
        _pin_procfs_inode(path)
        list_access = AccessFs.READ_DIR if path.is_dir() else AccessFs(0)
        rules.add_path_rule(path, access=AccessFs.READ_FILE | list_access)
    if writable:
        # Links and special files are left out, so the parent can read what was written.
        access = AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.READ_DIR
        access |= AccessFs.MAKE_REG | AccessFs.MAKE_DIR | AccessFs.REFER
        rules.add_path_rule(*writable, access=access | AccessFs.REMOVE_FILE | AccessFs.REMOVE_DIR)
        rules.add_path_rule(os.devnull, access=AccessFs.WRITE_FILE | AccessFs.TRUNCATE)
    if gpu:
        device_access = AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.IOCTL_DEV
        rules.add_path_rule(*list_device_nodes(), access=device_access)
        # cuInit names its threads through TID/comm with O_TRUNC, and fails if that is denied.
        _pin_procfs_inode(_THREADS_DIRECTORY)
        rules.add_path_rule(_THREADS_DIRECTORY, access=AccessFs.WRITE_FILE | AccessFs.TRUNCATE)
    rules.apply()


def _pin_procfs_inode(path: Path) -> None:
    """A rule applies to an inode, and procfs may replace the inode of a path that is not open."""
    if path.is_relative_to("/proc"):
        os.open(path, os.O_PATH)


def _build_syscall_filter(gpu: bool, *, runs_code: bool) -> Callable[[], None]:
    import pyseccomp as seccomp

    # On ENOSYS, libc assumes an old kernel and falls back, for example from clone3 to clone.
    syscalls = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))
    if runs_code:
        _add_code_rules(syscalls, gpu)
        names = [*_ALLOWED_SYSCALLS, *_WRITING_SYSCALLS]
    else:
        names = [*_ALLOWED_SYSCALLS, "fcntl", "ioctl", "mmap", *(["prctl"] if gpu else [])]
    for name in (*names, *(_GPU_SYSCALLS if gpu else ())):
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
            syscalls.add_rule(seccomp.ALLOW, name)
    # Before Linux 6.2, Landlock allows truncating a readable file.
    for name, flags_index in ("open", 1), ("openat", 2):
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
            syscalls.add_rule(
                seccomp.ALLOW, name, seccomp.Arg(flags_index, seccomp.MASKED_EQ, os.O_TRUNC, 0)
            )
            # On every kernel, Landlock allows these only where it allows writing.
            for mode in (os.O_WRONLY, os.O_RDWR) if gpu or runs_code else ():
                is_writing = seccomp.Arg(flags_index, seccomp.MASKED_EQ, os.O_ACCMODE, mode)
                syscalls.add_rule(seccomp.ALLOW, name, is_writing)
    only_threads = seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD)
    syscalls.add_rule(seccomp.ALLOW, "clone", only_threads)
    syscalls.add_rule(seccomp.ALLOW, "tgkill", seccomp.Arg(0, seccomp.EQ, os.getpid()))
    syscalls.add_rule(seccomp.ALLOW, "prlimit64", seccomp.Arg(2, seccomp.EQ, 0))
    if gpu:
        syscalls.add_rule(seccomp.ALLOW, "socket", seccomp.Arg(0, seccomp.EQ, socket.AF_UNIX))
        # CUDA looks for a Multi-Process Service daemon, and ENOENT says that there is none.
        syscalls.add_rule(seccomp.ERRNO(errno.ENOENT), "connect")
    load: Callable[[], None] = syscalls.load
    return load


def _add_code_rules(syscalls: Any, gpu: bool) -> None:
    """Restrict the arguments of the system calls with which code could pass the other rules."""
    import pyseccomp as seccomp

    def add_rules(action: int, name: str, index: int, values: Iterable[int]) -> None:
        for value in values:
            syscalls.add_rule(action, name, seccomp.Arg(index, seccomp.EQ, value))

    def allow_masked(name: str, index: int, mask: int, value: int) -> None:
        syscalls.add_rule(seccomp.ALLOW, name, seccomp.Arg(index, seccomp.MASKED_EQ, mask, value))

    for name in _IGNORED_SYSCALLS:
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
            syscalls.add_rule(seccomp.ERRNO(0), name)
    # Without explicit times it must fail, or `Path.touch` would assume that its file exists.
    syscalls.add_rule(seccomp.ERRNO(0), "utimensat", seccomp.Arg(2, seccomp.NE, 0))
    # Other commands can signal a process, or lock a library's file.
    commands = fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL, _F_ADD_SEALS
    add_rules(seccomp.ALLOW, "fcntl", 1, (*commands, fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC))
    add_rules(seccomp.ERRNO(0), "fcntl", 1, (fcntl.F_SETLK, fcntl.F_SETLKW))
    # Other requests can change a readable file's attributes, or its file system.
    requests = termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD
    add_rules(seccomp.ALLOW, "ioctl", 1, (*requests, termios.TCGETS, termios.TIOCGWINSZ))
    if gpu:
        # The types of requests: 0 is NVIDIA's UVM, F its driver, and G the dxg device of WSL.
        for request_type in 0, ord("F"), ord("G"):
            allow_masked("ioctl", 1, 0xFF00, request_type << 8)
        add_rules(seccomp.ALLOW, "prctl", 0, _CODE_PRCTL_OPTIONS)
        syscalls.add_rule(seccomp.ALLOW, "mmap")
    else:
        # RLIMIT_DATA does not count memory that is both shared and anonymous.
        allow_masked("mmap", 3, mmap.MAP_SHARED, 0)
        allow_masked("mmap", 3, mmap.MAP_ANONYMOUS, 0)
