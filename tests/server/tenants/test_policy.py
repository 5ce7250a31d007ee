"""The access rules, without a server."""

import pytest

import packwell as pw
from packwell.server import Settings
from packwell.server.access import AccessPolicy, Role
from packwell.server.access.policy import bearer_token


def check(role, settings, headers, peer):
    policy = AccessPolicy(settings)
    return policy.authorize(role, headers, peer, policy.bearer_of(bearer_token(headers)), False)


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
    assert check(Role.OPEN, *arguments) is None
    for role in (Role.READ, Role.RUN, Role.CHANGE, Role.PRIVATE_READ):
        if allowed:
            assert check(role, *arguments) is None
        else:
            with pytest.raises(pw.Forbidden, match="another site"):
                check(role, *arguments)


@pytest.mark.parametrize(
    ("settings", "headers", "allowed"),
    [
        ({}, {}, False),
        ({}, {"host": "localhost.site.example"}, False),
        ({}, {"host": "127.0.0.1.site.example"}, False),
        ({}, {"host": "example."}, False),
        (
            {},
            {"host": "127.0.0.1", "origin": "http://site.example", "sec-fetch-site": "none"},
            False,
        ),
        ({}, {"host": "upstream:8080"}, True),
        ({}, {"host": "192.0.2.1:8080"}, True),
        ({"admin_token": "a"}, {}, False),
        ({"admin_token": "a"}, {"authorization": "Bearer a"}, True),
        ({"token": "t"}, {"authorization": "Bearer t"}, True),
        (
            {"allowed_hosts": "other.example, Site.Example"},
            {"origin": "https://site.example:8080"},
            True,
        ),
        ({"allowed_hosts": "site.example"}, {"sec-fetch-site": "cross-site"}, False),
        ({"allowed_hosts": "*"}, {}, True),
        ({"host": "0.0.0.0"}, {}, True),
        ({"host": "0.0.0.0", "allowed_hosts": "other.example"}, {}, False),
    ],
)
def test_the_hosts_by_which_a_request_without_a_token_may_come(settings, headers, allowed):
    arguments = Settings(**settings), {"host": "site.example:8080"} | headers, "127.0.0.1"
    if allowed:
        assert check(Role.READ, *arguments) is None
    else:
        with pytest.raises(pw.Forbidden, match="another site"):
            check(Role.READ, *arguments)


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


def test_the_ordinary_token_is_told_why_nothing_changes_and_pulls_nothing():
    policy, bearer = AccessPolicy(Settings(token="t"), "roll it out"), {"authorization": "Bearer t"}
    arguments = bearer, "192.0.2.1", policy.bearer_of("t"), False
    with pytest.raises(pw.InvalidState, match="roll it out"):
        policy.authorize(Role.CHANGE, *arguments)
    with pytest.raises(pw.Forbidden, match="PACKWELL_ADMIN_TOKEN"):
        policy.authorize(Role.PRIVATE_READ, *arguments)
