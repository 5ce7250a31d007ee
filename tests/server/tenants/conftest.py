import pytest

from tests.server.tenants.support import keyed_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with keyed_server(tmp_path_factory.mktemp("tenants") / "store") as running:
        yield running
