"""Runs Infinity on PyTorch, in an environment of its own, with its telemetry off."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.ops.support import free_port, running
from tests.support.environments import python_with
from tests.support.server import wait_until
from tests.support.zoo import Unavailable

_REQUIREMENT = "infinity-emb[server,torch]==0.0.78"
_FLAGS = "v2 --engine torch --device cpu --dtype float32 --no-bettertransformer --no-model-warmup"
_OFFLINE = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}


@contextmanager
def infinity(model: Path, name: str, threads: int) -> Iterator[int]:
    """Serve a folder at /v1/embeddings and yield the port, or raise `Unavailable`."""
    try:
        python = python_with(_REQUIREMENT)
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"pip cannot install {_REQUIREMENT}") from error
    port = free_port()
    # The environment has been moved, so its scripts name an interpreter that is gone.
    command = [python, python.with_name("infinity_emb"), *_FLAGS.split(), "--log-level", "warning"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--url-prefix", "/v1"]
    command += ["--model-id", model, "--served-model-name", name]
    environment = os.environ | _OFFLINE | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": ""}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with running(command, log, cwd=folder, env=environment) as process:

            def is_listening() -> bool:
                if process.poll() is not None:
                    raise Unavailable(f"it ended at its start: {log.read_text()[-500:]}")
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", port)) == 0

            wait_until(is_listening, "Infinity", timeout=300)
            yield port
