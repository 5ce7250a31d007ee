"""Defines `packwell demo`, a short tour of the weights cache on a real server."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import click

import packwell as pw
from packwell.cli import output
from packwell.cli.options import json_option
from packwell.server.settings import Settings, variable_for

_TENANTS = ("acme", "globex", "initech", "umbrella")
_CHANNELS = 128


@click.command()
@json_option
def demo(as_json: bool) -> None:
    """Take a short tour, on a server that it starts and stops itself."""
    say: Callable[[str], None] = (lambda _: None) if as_json else click.echo
    with _temporary_server() as url, pw.Client(url) as client:
        say(f"Started a server at {url}, with an empty store.")
        cache = _tour(client, say)
    say(
        f"\nhits {cache['hits']}, misses {cache['misses']}, rejected {cache['rejected']}; "
        f"{cache['bytes']} bytes stored, {cache['bytes_saved']} bytes saved "
        f"({output.size(cache['bytes_saved'])})"
    )
    if as_json:
        output.print_json(cache)


def _tour(client: "pw.Client", say: Callable[[str], None]) -> dict[str, Any]:
    """Register, run and finalize, say what happens, and return the cache's final counters."""
    import numpy as np

    random = np.random.default_rng(0)
    weights = random.standard_normal((_CHANNELS, 4, 4, _CHANNELS), np.float32) / 32
    image = random.standard_normal((1, 32, 32, _CHANNELS), np.float32)

    def register(tenant: str, weights: np.ndarray) -> None:
        try:
            operator = client.create_operator(
                tenant, "deconvolution2d", weights, stride=2, padding=1
            )
        except pw.InvalidState as refusal:
            say(f"  {tenant:<10} refused: {refusal}")
            return
        entry = operator["cache"]
        outcome = "hit: shares the" if entry["hit"] else "miss: packed"
        say(f"  {tenant:<10} {outcome} {output.size(entry['bytes'])} under {entry['key'][:12]}")

    def run(tenant: str) -> None:
        path = client.setup(tenant, image.shape)["path"]
        say(f"  {tenant:<10} {image.shape} -> {client.run(tenant, image).shape} by {path}")

    say(f"\n1. {len(_TENANTS)} tenants register the same 2x upsampler.")
    for tenant in _TENANTS:
        register(tenant, weights)
    say("\n2. Each runs it, on the one packed copy.")
    for tenant in _TENANTS:
        run(tenant)
    say("\n3. Soft finalization: known weights are welcome, new ones are not.")
    client.finalize("soft")
    register("hooli", weights)
    register("stark", weights * 2)
    say("\n4. Hard finalization: nothing more is created, and what exists still runs.")
    client.finalize("hard")
    register("wayne", weights)
    run(_TENANTS[0])
    return client.cache()


@contextmanager
def _temporary_server() -> Iterator[str]:
    """Run a server on a free port, without this shell's settings, and yield its URL."""
    variables = {variable_for(setting.name) for setting in fields(Settings)}
    environment = {name: value for name, value in os.environ.items() if name not in variables}
    with tempfile.TemporaryDirectory(prefix="packwell-demo-") as store:
        command = [sys.executable, "-P", "-m", "packwell", "serve", "--store", store, "--port", "0"]
        with subprocess.Popen(
            command, env=environment, stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                yield _wait_for_url(server)
            finally:
                server.terminate()
                server.communicate()


def _wait_for_url(server: subprocess.Popen[str]) -> str:
    """Read the server's log until it is ready, and return the URL that it logged."""
    url = line = ""
    for line in server.stderr or ():
        event = json.loads(line) if line.startswith("{") else {}
        url = str(event.get("url", url))
        if event.get("message") == "ready":
            return url
    raise pw.Error(f"the server did not start: {line.strip()}")
