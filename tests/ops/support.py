"""What the tests of deployments have in common."""

import ctypes
import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.server import PATIENCE, clean_environment

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


def program(name, package):
    return shutil.which(name) or pytest.skip(f"{name} is missing: install Debian's {package}")


def shell_environment(**extra):
    """That of a user who has activated the virtual environment."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return clean_environment(PATH=path, no_proxy="*", **extra)


def run(*command, **options):
    """The output of a command that must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


@contextmanager
def loopback_only():
    """Give this thread, and all that it starts, a network with nothing but loopback.

    No setting stops a Ray replica from listening on every address, or Chromium from asking the
    kernel for a route to a public IPv6 one.
    """
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as outer:
        if libc.unshare(CLONE_NEWNET):
            warnings.warn("without root, these tests share the machine's network", stacklevel=1)
            yield
            return
        try:
            with socket.socket() as handle:
                fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
            yield
        finally:
            assert libc.setns(outer.fileno(), CLONE_NEWNET) == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def session_of(leader):
    """The processes that a `running` command has started, itself included."""
    members = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError):
            if os.getsid(int(folder.name)) == leader.pid:
                members.append(int(folder.name))
    return members


@contextmanager
def running(command, log, **options):
    """A command in a session of its own, all of which ends with the block."""
    command = ["setpriv", "--pdeathsig", "KILL", *command]  # In case the tests are killed.
    with log.open("w") as output:
        leader = subprocess.Popen(
            command, stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield leader
    finally:
        for pid in session_of(leader):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        leader.wait()
