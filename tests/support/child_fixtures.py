"""Fixtures that turn on `tests.support.forked_children`, in this process and in forked workers."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from motionboard.worker.processes import spawn
from tests.support.forked_children import SOCKET_VARIABLE, patch_start_child


@pytest.fixture(scope="session", autouse=True)
def fork_socket_link():
    """The path of a link to the fork server's socket, which exists only while children fork."""
    # pytest's own directories can exceed the 108 bytes of a socket's path.
    with TemporaryDirectory() as directory:
        os.environ[SOCKET_VARIABLE] = str(link := Path(directory, "link"))
        patch_start_child()
        yield link


@pytest.fixture(scope="session")
def fork_socket_path(fork_socket_link):
    path = fork_socket_link.with_name("socket")
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        arguments = map(str, (os.getpid(), listener.fileno()))
        server = subprocess.Popen(
            [sys.executable, "-m", "tests.support.forked_children", *arguments],
            cwd=Path(__file__).parents[2],
            # These variables take effect at start-up or when torch is imported.
            env=spawn._DEFAULT_ENVIRONMENT | {"TORCH_DISABLE_NATIVE_JIT": "1"} | os.environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
    with server:
        yield path
        server.kill()


@pytest.fixture
def forked_children(fork_socket_link, fork_socket_path):
    """Fork the sandbox and training children that start during this test."""
    fork_socket_link.symlink_to(fork_socket_path)
    yield
    fork_socket_link.unlink(missing_ok=True)
