"""Headless Chromium, kept off the network."""

import re
from contextlib import contextmanager

import pytest

from tests.ops.support import loopback_only, program

PAGE_PATIENCE = 20
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def playwright():
    return pytest.importorskip("playwright.sync_api", reason="install the cluster extra")


def expect(locator):
    playwright().expect.set_options(timeout=PAGE_PATIENCE * 1000)
    return playwright().expect(locator)


@contextmanager
def chromium():
    """The browser reaches only the servers that are started inside this block."""
    path = program("chromium", "chromium")
    with loopback_only(), playwright().sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=FLAGS)


@contextmanager
def console(browser, url, **options):
    """A page. It may throw nothing, break no policy and ask no other host."""
    faults, origin = [], re.match(r"http://[^/]+", url)[0]
    own = (f"{origin}/", f"blob:{origin}/", "data:")
    with browser.new_context(**{"viewport": {"width": 1240, "height": 900}} | options) as context:
        page = context.new_page()
        page.set_default_timeout(PAGE_PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page.goto(url)
        try:
            yield page
        finally:
            assert not faults


def bytes_of_a_refresh(page):
    """Those of the latest answer from each route that the console polls, with its headers."""
    requests = page.evaluate("performance.getEntriesByType('resource').map((e) => e.toJSON())")
    polled = (each for each in requests if each["initiatorType"] == "xmlhttprequest")
    return sum({each["name"].partition("?")[0]: each["transferSize"] for each in polled}.values())
