"""The access rules, without a server."""

import pytest

import packwell as pw
from packwell.server import Settings
from packwell.server.access import Role, check


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({}, True),
        ({"origin": "http://127.0.0.1:8080"}, True),
        ({"origin": "http://[::1]:8080", "host": "[::1]:8080"}, True),
        ({"origin": "http://localhost:3000", "sec-fetch-site": "same-origin"}, True),
        ({"origin": "http://127.0.0.1:3000"}, False),
        ({"origin": "https://site.example"}, False),
        ({"origin": "null"}, False),
        ({"sec-fetch-site": "cross-site"}, False),
        ({"sec-fetch-site": "same-site"}, False),
        ({"origin": "http://site.example:8080", "host": "site.example:8080"}, False),
    ],
)
def test_the_cross_site_rule(headers, allowed):
    arguments = Settings(), {"host": "127.0.0.1:8080"} | headers, "127.0.0.1"
    assert check(Role.RUN, *arguments) is None
    if allowed:
        assert check(Role.CHANGE, *arguments) is None
    else:
        with pytest.raises(pw.Forbidden, match="another site"):
            check(Role.CHANGE, *arguments)


@pytest.mark.parametrize(
    ("host", "peer"), [("0.0.0.0", "127.0.0.1"), ("::", "::1"), ("127.0.0.1", "192.0.2.1")]
)
def test_another_address_takes_changes_only_with_an_admin_token(host, peer):
    assert check(Role.RUN, Settings(host=host), {}, peer) is None
    with pytest.raises(pw.Forbidden, match="PACKWELL_ADMIN_TOKEN"):
        check(Role.CHANGE, Settings(host=host), {}, peer)
    page = {"authorization": "Bearer a", "origin": "https://site.example", "host": "site.example"}
    assert check(Role.CHANGE, Settings(host=host, admin_token="a\n"), page, peer) is None


def test_one_token_alone():
    bearer = {"authorization": "bearer t"}
    assert check(Role.READ, Settings(admin_token="a"), {}, None) is None
    with pytest.raises(pw.Unauthorized):
        check(Role.CHANGE, Settings(token="t"), {}, None)
    with pytest.raises(pw.Forbidden, match="PACKWELL_ADMIN_TOKEN"):
        check(Role.CHANGE, Settings(token="t"), bearer, None)
