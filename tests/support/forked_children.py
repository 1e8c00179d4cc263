"""Fork the children that run and train models from a server that has already imported torch.

A new child spends two to three seconds on imports. A forked one runs the same module with the same
pipes, environment and confinement. Its memory use, priority, command line and parent differ, so the
tests of limits and of process lifetimes do not request `forked_children`.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from motionboard.worker.processes import spawn

# An installation inherits no variable that starts with MOTIONBOARD_.
SOCKET_VARIABLE = "TEST_FORK_SOCKET"
_PRELOADED_MODULES = (
    "torch._dynamo",
    "motionboard.models.inference.torch_predictor",
    "motionboard.models.trainer",
    "motionboard.worker.processes.ipc",
    "motionboard.local_scoring",
    "motionboard.evaluator.formats.code_package",
    "motionboard.models.inference.code_predictor",
    "motionboard.models.inference.torch_adaptation",
    "motionboard.worker.sandbox.confinement",
    "motionboard.worker.sandbox.messages",
    "py_landlock",
    "pyseccomp",
)


class ForkedChild:
    """The part of `subprocess.Popen` that the callers of `spawn.start_child` use."""

    def __init__(self, socket_path, command, *, env, stderr, **_options):
        (child_stdin, stdin), (stdout, child_stdout) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self.returncode, self._wait_lock = None, threading.Lock()
        self._connection = socket.socket(socket.AF_UNIX)
        self._connection.connect(socket_path)
        request = json.dumps([command[command.index("-m") + 1], env]).encode()
        descriptors = [child_stdin, child_stdout, stderr.fileno() if stderr else 2]
        socket.send_fds(self._connection, [request], descriptors)
        os.close(child_stdin)
        os.close(child_stdout)
        self.pid = self._receive_integer()

    def __enter__(self):
        return self

    def __exit__(self, *_exception):
        with self._connection:
            self.stdout.close()
            try:
                self.stdin.close()
            finally:
                self.wait()

    def wait(self):
        with self._wait_lock:
            if self.returncode is None:
                self.returncode = self._receive_integer()
        return self.returncode

    def kill(self):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def _receive_integer(self):
        return int(self._connection.recv(12, socket.MSG_WAITALL))


def patch_start_child():
    """Make `spawn.start_child` fork whenever the path in `SOCKET_VARIABLE` exists."""

    def start_process(command, **options):
        if (path := os.environ.get(SOCKET_VARIABLE)) and Path(path).exists():
            return ForkedChild(path, command, **options)
        return subprocess.Popen(command, **options)

    spawn.subprocess = SimpleNamespace(Popen=start_process, PIPE=subprocess.PIPE)


def _serve_requests(listener):
    spawn.exit_with_parent()
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    while True:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                _supervise_child(connection)


def _supervise_child(connection):
    """Send the child's process ID and exit status. Exit when the requesting process does."""
    request, descriptors, *_ = socket.recv_fds(connection, 2**16, 3)
    parent_pid = os.getpid()
    if (pid := os.fork()) == 0:
        connection.close()
        _run_module(*json.loads(request), descriptors, parent_pid)
    for descriptor in descriptors:
        os.close(descriptor)

    def exit_on_disconnect():
        with suppress(OSError):
            connection.recv(1)
        os._exit(0)

    threading.Thread(target=exit_on_disconnect, daemon=True).start()
    with suppress(OSError):
        connection.sendall(b"%12d" % pid)
        connection.sendall(b"%12d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run_module(module, environment, descriptors, parent_pid):
    os.setpgid(0, 0)
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    # At a lower priority, training would starve behind the other tests while its own test polls.
    os.nice = lambda _increment: 0
    sys.argv[1:] = [str(parent_pid)]
    runpy.run_module(module, run_name="__main__")
    os._exit(0)


if __name__ == "__main__":
    _serve_requests(socket.socket(fileno=int(sys.argv[2])))
