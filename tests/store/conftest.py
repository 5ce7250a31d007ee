import pytest

from packwell.store import Store


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(path):
    with Store(path) as store:
        yield store


@pytest.fixture
def other(store):
    """A second worker on the same store."""
    with Store(store.path) as other:
        yield other
