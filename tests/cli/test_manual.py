"""The commands and code in docs/http.md and docs/cli.md run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.server.samples import IMAGE, scaler
from tests.support.paths import DOCS
from tests.support.server import Server, clean_environment


@pytest.mark.breadth
@pytest.mark.parametrize("page", ["http.md", "cli.md"])
def test_the_examples_run(tmp_path, page):
    (tmp_path / "models").mkdir()
    for name, factor in (("net", 2), ("tuned", 3), ("models/net", 2)):
        (tmp_path / f"{name}.onnx").write_bytes(scaler(factor))
    np.save(tmp_path / "input.npy", IMAGE)
    blocks = re.findall(r"```(sh|python|json)\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert blocks

    with Server(tmp_path / "store") as server:
        environment = clean_environment(PACKWELL_URL=server.url, no_proxy="*")
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        printed = ""
        for language, code in blocks:
            if language == "json":
                assert printed.endswith(code.strip())
                continue
            code = code.replace("localhost:8080", f"127.0.0.1:{server.port}")
            program = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
            done = subprocess.run(
                [*program, code], cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, code + done.stderr
            printed = done.stdout
        assert max(event["status"] for event in server.events("request")) < 300
