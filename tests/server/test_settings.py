import pytest

import packwell as pw
from packwell.server import Settings
from packwell.server.worker import threads_for


def test_settings_hide_tokens_and_refuse_nonsense():
    assert "hunter2" not in repr(Settings(token="hunter2", admin_token="hunter2"))
    with pytest.raises(pw.InvalidParameter, match="workers is 0"):
        Settings(workers=0)


def test_threads_are_divided_among_workers():
    assert [threads_for(Settings(threads=8, workers=3), index) for index in range(3)] == [3, 3, 2]
    assert [threads_for(Settings(threads=1, workers=2), index) for index in range(2)] == [1, 1]
