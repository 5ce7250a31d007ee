"""Reads the code blocks of the README and of docs/, and runs them as a reader would.

A test takes the blocks that it runs with `commands`. tests/test_docs.py finds those calls, and
requires every other block of commands to say that it is not run.
"""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.paths import ROOT
from tests.support.server import Server, clean_environment

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
NOT_RUN = re.compile(r"^# Not run by the tests, because \w+", re.MULTILINE)


class Block(NamedTuple):
    language: str
    code: str


def blocks(page):
    """Returns the code blocks of a page, which is named by its path in the repository."""
    return [Block(*found) for found in FENCED.findall((ROOT / page).read_text())]


def select(page, language, *texts):
    """Returns the one block that holds each text, or else all that are not marked as not run."""
    found = [block.code for block in blocks(page) if block.language == language]
    chosen = [] if texts else [code for code in found if not NOT_RUN.search(code)]
    for text in texts:
        holders = [code for code in found if text in code]
        assert len(holders) == 1, f"{len(holders)} {language} blocks of {page} hold {text!r}"
        chosen += holders
    assert chosen, f"{page} has no {language} block"
    return chosen


def shown(page, language, *texts):
    """Returns output or configuration, or commands that the caller only reads."""
    return "".join(select(page, language, *texts))


def commands(page, language, *texts):
    """Returns commands that the caller runs. Write its arguments as literal strings."""
    return shown(page, language, *texts)


def run_shell(script, server, folder, **variables):
    """Runs a page's commands in `folder` against `server`, if any, and returns what they print."""
    environment = clean_environment(no_proxy="127.0.0.1", **variables)
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    if server:
        script = script.replace("localhost:8080", f"127.0.0.1:{server.port}")
        environment["PACKWELL_URL"] = server.url
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, env=environment, text=True)


def run_python(code, server=None):
    """Runs a page's Python in this process, and returns the names that it defines."""
    if server:
        code = code.replace("localhost:8080", f"127.0.0.1:{server.port}")
    exec(code, names := {})
    return names


def serving(script, folder, **options):
    """Returns the `Server` that a page's `packwell serve` starts, but on free loopback ports."""
    script = re.sub(r"--grpc-port \d+", "--grpc-port 0", script)
    packwell = 'packwell() { exec "$0" -m packwell "$@" --host 127.0.0.1 --port 0; }'
    command = ["bash", "-ec", f"{packwell}\n{script}", sys.executable]
    return Server(folder / "packwell-store", command=command, cwd=folder, **options)
