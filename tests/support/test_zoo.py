"""A model that cannot be downloaded skips its tests, but fails them in CI."""

import pytest

from tests.support import zoo


@pytest.mark.parametrize(("ci", "error"), [("", zoo.Unavailable), ("true", RuntimeError)])
def test_a_failed_download(ci, error, monkeypatch, tmp_path):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(zoo, "CACHE", tmp_path)
    with pytest.raises((zoo.Unavailable, RuntimeError), match="cannot download") as raised:
        zoo.text_detector()
    assert raised.type is error
