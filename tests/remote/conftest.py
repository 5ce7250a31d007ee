from contextlib import ExitStack
from itertools import count

import pytest

from packwell.store import Store
from tests.support import s3


@pytest.fixture(scope="session")
def moto_port():
    with s3.moto() as port:
        yield port


@pytest.fixture
def proxy(moto_port, monkeypatch):
    with s3.Proxy(moto_port) as proxy:
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def url(proxy):
    return s3.new_url()


@pytest.fixture
def host(url, tmp_path):
    """Open one more host on the bucket, by default with an empty disk."""
    numbers = count()
    with ExitStack() as stack:

        def open_host(path=None, **options):
            path = path or tmp_path / f"host-{next(numbers)}"
            return stack.enter_context(Store(path, **{"remote": url} | options))

        yield open_host
