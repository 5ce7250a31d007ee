import itertools

import pytest

from tests.server.samples import create_upsampler
from tests.support.server import Server

_numbers = itertools.count()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with the default limits. Tests keep apart by their `name` and `cache`."""
    store = tmp_path_factory.mktemp("shared") / "store"
    with Server(store, "--threads", 2, "--grpc-port", 0) as running:
        yield running


@pytest.fixture
def name():
    return f"name-{next(_numbers)}"


@pytest.fixture
def cache(server, name):
    return server.client.create_cache(name)["name"]


@pytest.fixture
def upsampler(server, name):
    """The name of an operator that turns samples.INPUT into samples.OUTPUT."""
    return create_upsampler(server.client, name)
