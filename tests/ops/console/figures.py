"""Compares what the console shows of one family under a budget with what the API says."""

import re
from collections import Counter

import numpy as np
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

    samples = server.samples()
    _assert_traffic(page, samples)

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
        for column, seconds in {
            "Mean wait": queue["ns"] / good["count"] / 1e9 if good["count"] else None,
            "Median": _latency(samples, 0.5, model=model["name"]),
            "p99": _latency(samples, 0.99, model=model["name"]),
        }.items():
            _assert_duration(user.cell("registrations", label, column).text_content(), seconds)


def _assert_traffic(page, samples):
    """No call may have come since the page was opened, or it would show only the latest."""
    _assert_duration(page.locator("#latency b").text_content(), _latency(samples, 0.5))
    if tail := _latency(samples, 0.99):
        _assert_duration(page.locator("#latency p").text_content().removeprefix("p99 "), tail)
    refused = sum(
        each.value
        for each in samples["packwell_requests_total"]
        if each.labels["method"] == "POST" and int(each.labels["status"]) >= 400
    )
    expect(page.locator("#refused b")).to_have_text(f"{refused:,.0f}")
    runs, saved = (
        sum(each.value for each in samples[f"packwell_{name}"])
        for name in ("run_requests_count", "runs_saved_total")
    )
    merged = f"in place of {runs + saved:,.0f};" if runs else "No run could be shared yet"
    expect(page.locator("#merged")).to_contain_text(merged)


def _latency(samples, share, **labels):
    """The quantile as Prometheus's `histogram_quantile` defines it, or None with no answers."""
    cumulative = Counter({0.0: 0})
    for each in samples["packwell_inference_seconds_bucket"]:
        if labels.items() <= each.labels.items():
            cumulative[float(each.labels["le"])] += each.value
    bounds, counts = zip(*sorted(cumulative.items()), strict=True)
    if not counts[-1]:
        return None
    rank = share * counts[-1]
    upper = np.searchsorted(counts, rank)
    return np.interp(rank, counts[upper - 1 : upper + 1], bounds[upper - 1 : upper + 1])


def _assert_duration(text, seconds):
    if seconds is None:
        assert not re.search(r"\d", text)
    else:
        number, unit = re.match(r"([\d.]+)\s(m?s)", text).groups()
        assert float(number) / (1000 if unit == "ms" else 1) == pytest.approx(seconds, rel=0.01)
