"""Builds and runs images: with Docker where an engine runs, else with buildah and namespaces."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.ops.support import free_port, loopback_only
from tests.support.paths import ROOT

REPOSITORY = ROOT
VOLUME = "/var/lib/packwell"


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout.strip()


def build_arguments(arguments):
    return [f"--build-arg={name}={value}" for name, value in arguments.items()]


class Docker:
    def __init__(self, folder):
        self._volume = f"packwell-test-{os.getpid()}"
        self._images = []

    def build_packwell(self, tag):
        base = os.environ.get("BASE_IMAGE")
        self.build(tag, REPOSITORY / "Dockerfile", REPOSITORY, {"BASE_IMAGE": base} if base else {})

    def build(self, tag, dockerfile, context, arguments):
        output("docker", "build", "-t", tag, "-f", dockerfile, *build_arguments(arguments), context)
        self._images.append(tag)

    def config(self, tag):
        return json.loads(output("docker", "image", "inspect", tag))[0]["Config"]

    def shell(self, tag, script, offline=False):
        network = ["--network=none"] if offline else []
        return output("docker", "run", "--rm", *network, "--entrypoint", "sh", tag, "-c", script)

    def start(self, tag, environment):
        """Run with a read-only root. Containers of one image share a volume."""
        port = free_port()
        name = f"{self._volume}-{port}"
        process = subprocess.Popen(
            [
                *("docker", "run", "--rm", "--read-only", "--name", name),
                *("-p", f"127.0.0.1:{port}:8080", "-v", f"{self._volume}-{tag}:{VOLUME}"),
                *(f"--env={key}={value}" for key, value in environment.items()),
                tag,
            ]
        )
        return Container(
            port,
            process,
            stop=lambda: output("docker", "stop", "--time", "60", name),
            execute=lambda command: output("docker", "exec", name, *command),
        )

    def close(self):
        for tag in reversed(self._images):
            output("docker", "volume", "rm", "--force", f"{self._volume}-{tag}")
            output("docker", "image", "rm", tag)


class Buildah:
    """Needs root. The base is made by debootstrap, so no image is pulled."""

    def __init__(self, folder):
        self._folder = folder
        self._roots = {}

    def build_packwell(self, tag):
        context = self._folder / "context"
        ignored = shutil.ignore_patterns(".git", ".venv", ".*_cache")
        shutil.copytree(REPOSITORY, context, ignore=ignored)
        self._download_wheels(context)
        self.build(tag, context / "Dockerfile", context, {"BASE_IMAGE": self._make_base()})

    def build(self, tag, dockerfile, context, arguments):
        options = ("--format=docker", "--pull-never", *build_arguments(arguments))
        self._buildah("build", "-t", tag, "-f", dockerfile, *options, context)

    def config(self, tag):
        return json.loads(self._buildah("inspect", "--type=image", tag))["Docker"]["config"]

    def shell(self, tag, script, offline=False):
        command = self._command(tag, ["sh", "-c", script], {})
        with loopback_only() if offline else nullcontext():
            return output(*command)

    def start(self, tag, environment):
        """Run as process 1 with a read-only root. Containers of one image share a volume."""
        port = free_port()
        # The container has the host's network, so it must not listen on every address.
        environment = {**environment, "PACKWELL_HOST": "127.0.0.1", "PACKWELL_PORT": port}
        environment["PACKWELL_GRPC_PORT"] = 0  # These containers share the machine's network.
        config = self.config(tag)
        process = subprocess.Popen(
            self._command(tag, config["Entrypoint"] + config["Cmd"], environment)
        )

        def stop():
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            os.kill(int(children), signal.Signals[config["StopSignal"]])

        def execute(command):
            return output(*self._command(tag, command, environment))

        return Container(port, process, stop, execute)

    def close(self):
        shutil.rmtree(self._folder)

    def _buildah(self, *arguments):
        storage = ("--root", self._folder / "storage", "--runroot", self._folder / "run")
        environment = {**os.environ, "BUILDAH_ISOLATION": "chroot"}
        return output("buildah", "--storage-driver=vfs", *storage, *arguments, env=environment)

    def _make_base(self):
        root = Path(tempfile.gettempdir(), "packwell-bookworm")
        if not root.exists():  # It takes a minute, so it is kept for the next run.
            staging = self._folder / "bookworm"
            packages = "--include=python3,python3-venv,ca-certificates"
            output("debootstrap", "--variant=minbase", packages, "bookworm", staging)
            for cache in ("var/cache/apt", "var/lib/apt/lists"):
                shutil.rmtree(staging / cache)
            staging.rename(root)
        container = self._buildah("from", "scratch")
        self._buildah("add", container, root, "/")
        self._buildah("commit", "--rm", container, "packwell-base")
        return "localhost/packwell-base"

    def _download_wheels(self, context):
        output(
            *(sys.executable, "-m", "pip", "download", "--dest", context / "docker/wheels"),
            *("--python-version=3.11", "--only-binary=:all:"),  # Debian bookworm's Python.
            *("--constraint", context / "constraints.txt", context, "setuptools"),
        )

    def _command(self, tag, command, environment):
        config = self.config(tag)
        volume = self._folder / f"volume-{tag}"
        if tag not in self._roots:
            container = self._buildah("from", "--pull-never", tag)
            self._roots[tag] = self._buildah("mount", container)
            output("cp", "--archive", self._roots[tag] + VOLUME, volume)
        root = shlex.quote(self._roots[tag])
        mounts = (
            f"mount --bind {root} {root} && mount -o remount,bind,ro {root} && "
            f"mount -t proc proc {root}/proc && mount --rbind /dev {root}/dev && "
            f'mount --bind {shlex.quote(str(volume))} {root}{VOLUME} && exec "$@"'
        )
        return [
            *("unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", mounts, "sh"),
            *("chroot", f"--userspec={config['User']}", "--groups=", self._roots[tag]),
            *("env", "--ignore-environment", f"--chdir={config['WorkingDir']}", *config["Env"]),
            *(f"{key}={value}" for key, value in environment.items()),
            *command,
        ]


class Container:
    def __init__(self, port, process, stop, execute):
        self.url = f"http://127.0.0.1:{port}"
        self.process = process
        self.execute = execute
        self._stop = stop

    def stop(self):
        """Send the image's stop signal, and return the exit status."""
        try:
            if self.process.poll() is None:
                self._stop()
            return self.process.wait(90)
        finally:
            self.process.kill()


def choose_engine():
    if (
        shutil.which("docker")
        and not subprocess.run(["docker", "info"], capture_output=True).returncode
    ):
        return Docker
    if os.geteuid() == 0 and shutil.which("buildah") and shutil.which("debootstrap"):
        return Buildah
    pytest.fail("an image needs a Docker engine, or root and Debian's buildah and debootstrap")
