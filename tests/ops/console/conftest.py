from contextlib import contextmanager

import pytest

from tests.ops.browser import chromium, console
from tests.ops.console.user import DEVICES, User
from tests.support.server import Server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_server(browser, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("console") / "store") as server:
        yield server


@pytest.fixture
def server(shared_server):
    """It is empty."""
    client = shared_server.client
    for each in client.models():
        client.delete_model(each["name"])
    for each in client.operators():
        client.delete_operator(each["name"])
    for each in client.caches():
        client.delete_cache(each["name"])
    return shared_server


@pytest.fixture(params=DEVICES)
def visit(request, browser):
    """`with visit(url) as user` opens the console, on each device."""

    @contextmanager
    def visit(url):
        with console(browser, url, **DEVICES[request.param]) as page:
            yield (user := User(page, request.param))
            user.assert_fits()

    return visit


@pytest.fixture
def user(visit, server):
    with visit(server.url) as user:
        yield user
