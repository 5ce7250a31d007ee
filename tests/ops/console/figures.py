"""Compares what the console shows of one family under a budget with what the API says."""

import re
from collections import Counter

import pytest

from tests.ops.browser import expect
from tests.ops.console.user import shown_bytes


def assert_figures_are_the_apis(user, server):
    """The expected values come from the routes that the console does not poll."""
    page, client = user.page, server.client
    cache, entries = client.cache(), list(client.entries())
    unused = sum(entry["bytes"] for entry in entries if not entry["users"])
    models = client.models()
    unshared = sum(model["cache"]["bytes"] for model in models)
    saved = shown_bytes(unshared - (cache["bytes"] - unused))
    expect(page.locator("#saved")).to_contain_text(f"{saved}{shown_bytes(unshared)} without it")
    stored = f"{shown_bytes(cache['bytes'])}{cache['entries']:,} entries"
    stored += f", {shown_bytes(unused)} unused" if unused else ""
    expect(page.locator("#stored")).to_contain_text(stored)
    expect(page.locator("#hits")).to_contain_text(
        f"{cache['hits']:,} hits, {cache['misses']:,} misses"
    )
    expect(page.locator(".summary")).to_contain_text(f"{saved} saved")
    budget, held, loads, evictions = (
        int(server.metric(f"packwell_{name}"))
        for name in (
            "memory_budget_bytes",
            "loaded_bytes",
            "model_loads_total",
            "model_evictions_total",
        )
    )
    memory = (
        f"{shown_bytes(budget)}{shown_bytes(held)} in .*; {loads:,} loads?, {evictions:,} eviction"
    )
    expect(page.locator("#memory")).to_contain_text(re.compile(memory))

    counters = ("Entries", "Hits", "Misses", "Rejected", "Restored", "Rebuilt")
    shown = {"Stored": shown_bytes(cache["bytes"]), "Unused": shown_bytes(unused), "Saved": saved}
    for column, text in (shown | {name: f"{cache[name.lower()]:,}" for name in counters}).items():
        expect(user.cell("caches", "default", column)).to_have_text(text)

    expect(page.locator("#states")).to_have_text(f"{len(models):,} ready")
    own_bytes = Counter()
    for entry in entries:
        own_bytes[tuple(entry["users"][:2])] += entry["bytes"]
    for row in page.locator(".map .row:not(.stored)").all():
        own = own_bytes[row.locator(".name").text_content(),]
        expect(row).to_contain_text(f"adds {shown_bytes(own)}")

    labels = page.locator("#registrations td:first-child").all_text_contents()
    assert len(labels) == min(len(models), 20)
    for label in labels:
        model, own = client.model(label.removesuffix(":1")), own_bytes[label,]
        (stats,) = server.http.get(f"/v2/models/{model['name']}/stats").json()["model_stats"]
        good, bad, queue = (stats["inference_stats"][key] for key in ("success", "fail", "queue"))
        for column, text in {
            "Own": shown_bytes(own),
            "Shared": shown_bytes(model["cache"]["bytes"] - own),
            "Calls": f"{good['count'] + bad['count']:,}",
            "Failed": str(bad["count"]),
        }.items():
            expect(user.cell("registrations", label, column)).to_have_text(text)
        wait = user.cell("registrations", label, "Mean wait").text_content()
        if good["count"]:
            assert float(wait[:-3]) == pytest.approx(queue["ns"] / good["count"] / 1e6, rel=0.01)
        else:
            assert not re.search(r"\d", wait)
