"""The console's example values, on published models that leave their sizes open."""

import pytest

from tests.support.published import FILES

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="session")
def published_files():
    """They are downloaded before the browser's network is shut off."""
    return {name: FILES[name].path() for name in ("silero-16k", "text-recogniser")}


def test_an_example_works_or_the_page_says_what_to_change(published_files, user, server):
    for name, path in published_files.items():
        server.client.push_model(name, path)
    user.open("Try silero-16k:1")
    user.run("Answered in")
    user.close()
    user.open("Try text-recogniser:1")
    user.run("sizes with a question mark, in x [?, 3, ?, ?]", "Under Shape")
    user.type("Shape", "1, 3, 48, 320")
    user.run("Answered in")
