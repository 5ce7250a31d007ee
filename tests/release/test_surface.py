"""What a release made public stays. Never edit a release's list: add one for the next."""

from pathlib import Path

from tests.release.surface import all_facts


def test_no_released_name_argument_flag_route_field_or_metric_has_gone(tmp_path):
    releases = sorted(Path(__file__).parent.glob("*.txt"))
    assert releases
    current = all_facts(tmp_path)
    for release in releases:
        gone = [fact for fact in release.read_text().splitlines() if fact not in current]
        assert not gone, f"{release.stem} promised:\n" + "\n".join(gone)
