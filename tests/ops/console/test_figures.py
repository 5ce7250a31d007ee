"""What the console shows, against what the API says."""

import os
import re
import signal

import numpy as np
import pytest

import packwell as pw
from packwell.store import Store
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.ops.browser import bytes_of_a_refresh, expect
from tests.ops.console.figures import assert_figures_are_the_apis
from tests.ops.console.user import assert_in_view, variant
from tests.server.samples import IMAGE, WEIGHTS, create_upsampler, scaler
from tests.support import s3
from tests.support.encoder import FEEDS, Encoder
from tests.support.server import Server

pytestmark = pytest.mark.cluster


def test_each_figure_is_the_apis_before_and_after_a_restart(visit, tmp_path):
    other_table = {"words.weight": np.ones((500, 40), np.float32)}
    files = {"a": Encoder(), "b": Encoder(head=1), "table": Encoder(tensors=other_table)}
    with Server(tmp_path, "--memory-budget", 200_000) as server:
        for name, encoder in (files | {"gone": Encoder(head=2)}).items():
            server.client.push_model(name, encoder.content)
        server.client.delete_model("gone")
        for name in ("a", "table", "a"):
            server.client.infer(name, FEEDS)
        for _ in range(3):
            with pytest.raises(pw.InvalidParameter):
                server.client.infer("b", {"ids": FEEDS["ids"]})
        assert server.metric("packwell_model_evictions_total") > 0
        with visit(server.url) as user:
            assert_figures_are_the_apis(user, server)
            expect(user.cell("registrations", "b:1", "Calls")).to_have_text("3")
            server.stop()
            expect(user.page.locator("#outage")).to_contain_text("The server does not answer")
            server.flags += ["--port", str(server.port)]
            server.start()
            expect(user.page.locator("#status")).to_have_text("Live")
            assert_figures_are_the_apis(user, server)
            expect(user.page.locator("#latency")).to_contain_text("No answers yet")


def test_members_line_up_under_what_they_share(user, server):
    for name, seeds in {"net-10": (0, 1), "net-2": (0, 2), "twin": (0, 2), "x": (7, 8)}.items():
        server.client.push_model(name, variant(*seeds))
    for name in ("up", "up2"):
        create_upsampler(server.client, name)
    rows = user.page.locator(".map .row:not(.stored)")
    expect(user.page.locator(".summary .label")).to_have_text(["net-10:1+2", "up+1"])
    expect(rows.locator(".name")).to_have_text(["net-10:1", "net-2:1", "twin:1"])
    expect(user.page.locator(".stored")).to_contain_text("shared by 3")
    backbones = [row.locator(".swatch").first.bounding_box() for row in rows.all()]
    assert len({(box["x"], box["width"]) for box in backbones}) == 1
    assert [row.locator(".own").count() for row in rows.all()] == [1, 0, 0]
    user.open("twin:1", user.page.locator(".map"))
    expect(user.dialog).to_contain_text("net-10:1, net-2:1")
    user.close()
    user.activate(user.page.locator(".summary").last)
    expect(rows.locator(".name")).to_have_text(["up", "up2"])


@pytest.fixture(scope="module")
def crowded(browser, tmp_path_factory):
    with Store(path := tmp_path_factory.mktemp("crowded")) as store:
        for n in range(1200):
            weights = WEIGHTS + (0 if n < 900 else 1 + n % 100 if n < 1100 else n)
            store.put_operator(f"tenant-{n}", "deconvolution2d", {}, {"weights": weights})
    with Server(path, "--memory-budget", 1 << 20) as server:
        for _ in range(2):
            server.client.run("tenant-777", np.ones((1, 1, 1, 1), np.float32))
        yield server


def test_search_sorting_and_paging(visit, crowded):
    with visit(crowded.url) as user:
        table, sharing = user.page.locator("#registrations"), user.page.locator("#sharing")
        names = table.locator("td:first-child")
        expect(names).to_have_text([f"tenant-{n}" for n in (777, *range(19))])
        expect(user.page.locator("#states")).to_have_text("1,200 ready")
        expect(sharing.locator(".pager").last).to_contain_text("1\u20136 of 101")
        held = table.locator('td[data-label="Held in"]')
        expect(held).to_have_text(["memory", *["disk"] * 19])
        assert user.page.locator("main *").count() < 1000
        assert 0 < bytes_of_a_refresh(user.page) < 20_000

        user.choose("Sort by", "newest")
        expect(names.first).to_have_text("tenant-1199")
        user.press("Next", table)
        expect(names.first).to_have_text("tenant-1179")
        assert_in_view(names.first)
        user.press("Next", sharing.locator(".map"))
        expect(sharing.locator(".row .name").first).to_have_text("tenant-8")
        user.choose("Sort by", "own_bytes")
        expect(names.first).to_have_text("tenant-1100")
        expect(sharing.locator(".row .name").first).to_have_text("tenant-8")

        user.type(user.page.get_by_role("searchbox"), " TENANT-345")
        expect(names).to_have_text(["tenant-345"])
        expect(sharing.locator(".name")).to_have_text(["tenant-0", "tenant-345"])
        user.type(user.page.get_by_role("searchbox"), "<b>%_&limit=1")
        expect(table).to_have_text("Nothing has such a name.")


def test_an_older_version_that_failed_comes_first_and_says_why(visit, tmp_path):
    with Server(tmp_path) as server:
        server.client.push_model("net", scaler(2), version=1)
        server.stop()
        for path in (*tmp_path.glob("sources/*"), *tmp_path.glob("caches/*/entries/*/*")):
            path.unlink()
        server.start().client.push_model("net", variant(0, 1), version=2)
        with pytest.raises(pw.InvalidState):  # Only its default version is loaded uncalled.
            server.client.infer("net", IMAGE, version=1)
        server.client.create_operator("a-pool", "max_pooling2d", pool_size=2)
        with visit(server.url) as user:
            expect(user.page.locator("#registrations .badge")).to_have_text(
                ["failed", *["ready"] * 2]
            )
            expect(user.cell("registrations", "net:1", "State")).to_have_text("failed")
            for name, fact in (("net:1", "cannot be restored"), ("a-pool", "pool_size 2,2")):
                user.open(name, user.page.locator("#registrations"))
                expect(user.dialog).to_contain_text(fact)
                user.close()


def test_a_server_that_hangs_is_not_live(user, server):
    status = user.page.locator("#status")
    for n in range(30):
        server.client.create_cache(f"cache-{n}")
    expect(user.page.locator("#caches tbody tr")).to_have_count(31)
    user.row("caches", "default").scroll_into_view_if_needed()
    expect(status).to_have_text("Live")
    expect(status).not_to_be_in_viewport()
    os.kill(server.process.pid, signal.SIGSTOP)
    try:
        # A reading that had timed out, after 30 s, would say that the server does not answer.
        expect(user.page.locator("#outage")).to_contain_text("No answer yet")
        assert_in_view(user.page.locator("#outage"))
    finally:
        os.kill(server.process.pid, signal.SIGCONT)
    expect(status).to_have_text("Live")


def test_a_refresh_keeps_the_focus_on_its_subject(user, server):
    for name in "abc":
        server.client.push_model(name, scaler(2))
    names = user.page.locator("#registrations td:first-child")
    user.tab_to(button := user.page.get_by_role("button", name="Try b:1"))
    server.client.infer("c", IMAGE)
    expect(names).to_have_text(["c:1", "a:1", "b:1"])
    expect(button).to_be_focused()

    user.open("Try b:1")
    for _ in range(2):
        server.client.infer("b", IMAGE)
    expect(names).to_have_text(["b:1", "c:1", "a:1"])
    user.close()
    expect(button).to_be_focused()
    server.client.delete_model("b")
    expect(user.page.locator("#registrations")).to_be_focused()

    user.tab_to(family := user.page.locator(".summary"))
    user.page.keyboard.press("Enter")
    expect(family).to_have_attribute("aria-expanded", "false")
    expect(family).to_be_focused()


def test_the_longest_names_hide_nothing(user, server):
    cache = server.client.create_cache("W" * 128, max_bytes=1 << 30)["name"]
    for name in ("constructor" + "W" * 117, "__proto__"):
        server.client.push_model(name, variant(0, 1), cache=cache)
    expect(user.page.locator(".map .row")).to_have_count(3)
    expect(user.page.locator("tbody tr")).to_have_count(4)
    user.assert_fits()
    user.open("constructor" + "W" * 117 + ":1", user.page.locator("#registrations"))


def test_a_caches_models_can_be_listed(user, server):
    server.client.create_cache("staging")
    for name, cache in (("a", "default"), ("b", "staging")):
        server.client.push_model(name, scaler(2), cache=cache)
    expect(user.cell("registrations", "b:1", "Cache")).to_have_text("staging")
    user.press("staging")
    expect(names := user.page.locator("#registrations td:first-child")).to_have_text(["b:1"])
    assert_in_view(names)


def test_a_damaged_cache_has_a_row_and_can_be_deleted(visit, tmp_path):
    with Server(tmp_path) as server:
        server.client.create_cache("broken")
        server.stop()
        (ledger,) = tmp_path.glob("caches/broken.*/ledger.sqlite")
        ledger.write_bytes(b"Something else. " * 1000)
        with visit(server.start().url) as user:
            expect(user.cell("caches", "broken", "State")).to_have_text("damaged")
            expect(user.page.locator("#stored")).to_contain_text("not counting 1 damaged cache")
            user.open("Delete broken")
            expect(user.dialog).to_contain_text("which is damaged")
            user.confirm("Delete", "Deleted the cache broken")
            expect(user.page.locator("#caches tbody tr")).to_have_count(1)


def test_what_merging_saves_and_what_is_refused(visit, tmp_path):
    with Server(tmp_path / "store") as server, visit(server.url) as user:
        client, tenants = server.client, ["a", "b", "c", "d"]
        expect(user.page.locator("#merged")).to_contain_text("No run could be shared yet")
        client.push_model("encoder", bert_folder(tmp_path / "encoder"))
        for name in tenants:
            client.push_adapter(name, adapter_folder(tmp_path / "adapter"))
        client.classify(tenants, "a b")
        client.embed("encoder", "a b")
        expect(user.page.locator("#merged")).to_contain_text("60% of runs2 runs in place of 5")
        client.unload("a")
        for _ in range(20):
            with pytest.raises(pw.NotFound):
                client.classify("a", "a b")
        expect(user.cell("registrations", "a:1", "Failed")).to_have_text("20")
        expect(user.page.locator("#refused")).to_contain_text("20 to an unknown or unloaded name")


def test_how_far_a_host_is_behind_its_bucket(visit, tmp_path):
    with s3.moto() as port, s3.Proxy(port) as proxy:
        server = Server(tmp_path, "--remote", s3.new_url(), env=proxy.env)
        with server, visit(server.url) as user:
            server.client.push_model("net", scaler(2))
            position = server.metric("packwell_remote_position")
            line = user.page.locator("#remote")
            expect(line).to_contain_text(re.compile(f"answers.* behind, at change {position:.0f},"))
            proxy.fault = lambda *_: "deny"
            expect(line).to_contain_text(re.compile(r"does not answer This host is [2-9]\S* s"))
            expect(user.page.locator("#status")).to_have_text("Live")
            proxy.fault = lambda *_: None
            expect(line).to_contain_text("The bucket answers")
