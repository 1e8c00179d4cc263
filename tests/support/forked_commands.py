"""Run `motionboard` commands in processes forked from one that has already imported the libraries.

Importing them takes a new interpreter over a second, far longer than most commands take to run.
"""

import hashlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

from argon2 import PasswordHasher

from benchmarks.stack import MOTIONBOARD_EXECUTABLE, Installation, kill_process_group
from motionboard import cli
from motionboard.evaluator.leaks import screen
from motionboard.store.accounts import password_hashing
from tests.support.forked_children import patch_start_child

_PRELOADED_MODULE = "tests.support.preloaded_modules"
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([_PRELOADED_MODULE])
# Starting a process polls all the others, and only one thread can read an exit status.
_status_lock = threading.Lock()


class ForkedCommand:
    """The part of `subprocess.Popen` that tests use. `streams` are the paths of descriptors 0-2."""

    def __init__(self, arguments, environment, directory, streams):
        self.args = ["motionboard", *map(str, arguments)]
        self._process = _context.Process(
            target=_run_command, args=(self.args, environment, directory, streams)
        )
        with _status_lock:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _status_lock:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        if not multiprocessing.connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self._process.kill()


class ForkingInstallation(Installation):
    """An installation whose commands are forked, unless `forks_commands` is set to False."""

    forks_commands = True

    def __init__(self, home, **settings):
        # Each worker's spare child would spend seconds on imports.
        super().__init__(home, **{"spare_sandbox": False} | settings)

    def spawn_process(self, command):
        if not self.forks_commands or command[0] != MOTIONBOARD_EXECUTABLE:
            return super().spawn_process(command)
        self.log_path.touch()
        streams = os.devnull, self.log_path, self.log_path
        process = ForkedCommand(command[1:], self.environment, self.home.parent, streams)
        self._processes.append(process)
        return process

    def run_command(self, *arguments, token="", stdin=""):
        if not self.forks_commands:
            return super().run_command(*arguments, token=token, stdin=stdin)
        environment = self.environment | {"MOTIONBOARD_TOKEN": token}
        with TemporaryDirectory() as directory:
            streams = [Path(directory, name) for name in ("stdin", "stdout", "stderr")]
            streams[0].write_text(stdin)
            process = ForkedCommand(arguments, environment, Path.cwd(), streams)
            try:
                exit_code = process.wait(300)
            finally:
                kill_process_group(process)
            return subprocess.CompletedProcess(
                arguments, exit_code, *map(Path.read_text, streams[1:])
            )


def _run_command(arguments, environment, directory, streams):
    os.setsid()
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, (path, mode) in enumerate(zip(streams, ("rb", "ab", "ab"), strict=True)):
        with Path(path).open(mode) as stream:
            os.dup2(stream.fileno(), descriptor)
    # multiprocessing has closed the original.
    sys.argv, sys.stdin = arguments, open(0)  # noqa: SIM115
    # The fork server ignores an ImportError, which would only make every command slower.
    assert _PRELOADED_MODULE in sys.modules, f"the fork server cannot import {_PRELOADED_MODULE}"
    password_hashing._hasher = PasswordHasher(time_cost=1, memory_cost=8, parallelism=1)
    patch_start_child()
    _share_leak_references()
    cli.main()


def _share_leak_references():
    """Cache the leak screen's reference data by content, since each test copies a benchmark."""
    load_reference, references = screen._load_reference, {}

    def get_reference(scene):
        digest = hashlib.sha256(scene.windows.tobytes()).digest()
        key = digest, scene.windows.shape, scene.protocol, *scene.recordings, *scene.starts
        if key not in references:
            references[key] = load_reference(scene)
        return references[key]

    screen._load_reference = get_reference
