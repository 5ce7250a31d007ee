"""How `pw.Client` uploads a model when the server refuses one of its requests."""

import pytest

import packwell as pw
from tests.support.encoder import Encoder
from tests.support.server import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server whose limit on JSON is too low for any list of parts."""
    with Server(tmp_path_factory.mktemp("client") / "store", "--max-json-bytes", 64) as server:
        yield server


def test_a_file_goes_whole_if_the_list_of_its_parts_is_past_a_limit(server):
    content = Encoder().content
    for name in ("first", "second"):
        assert server.client.push_model(name, content)["bytes_sent"] == len(content)
    assert server.metric("packwell_requests_total", status="413") == 2


def test_a_long_upload_that_may_only_create_gets_the_refusal_that_precedes_its_body(server):
    server.client.push_model("taken", Encoder().content)
    with pytest.raises(pw.AlreadyExists, match="'taken:1' exists, and the request was only to"):
        server.client.push_model("taken", bytes(64 << 20), create_only=True)


def test_an_empty_file_is_refused_by_the_server(server, tmp_path):
    (tmp_path / "empty.onnx").touch()
    with pytest.raises(pw.InvalidParameter):
        server.client.push_model("empty", tmp_path / "empty.onnx")
