"""Keys and usage in the console, and what a tenant sees there."""

import re
import time
from contextlib import closing

import pytest

import packwell as pw
from packwell.store import UsageLog
from tests.formats.huggingface.small_bert import adapter_folder, bert_folder
from tests.manual.pages import run_shell
from tests.ops.browser import expect
from tests.ops.console.user import assert_markup_stays_text
from tests.server.samples import IMAGE, scaler
from tests.server.tenants.support import ADMIN, keyed_server, tenant

pytestmark = pytest.mark.cluster

TOKEN = ADMIN["PACKWELL_ADMIN_TOKEN"]
HOUR, DAY = 3600, 86400


def test_the_life_of_a_key(visit, tmp_path):
    with keyed_server(tmp_path) as server, visit(server.url) as user:
        server.client.push_model("acme.net", scaler(2))
        user.go_to("Keys")
        user.open("Enter it…")
        user.give_token(TOKEN)
        user.open("New key…")
        user.type("Name", "acme")
        user.type("Models", "<img>")
        user.press("Create")
        expect(user.dialog.locator("output")).to_contain_text("<img> is no name")
        assert_markup_stays_text(user)
        user.type("Models", "acme.*, shop.*")
        user.type("Bases", "encoder")
        user.choose("It may upload", True)
        user.type("Requests a second", "50")
        user.type("Size limit", "0.5")
        user.field("Expires").fill("2099-01-31T12:30")
        user.press("Create")
        expect(user.dialog).to_contain_text("cannot be shown again")
        expect(user.field("Token")).to_be_focused()
        acme = pw.Client(server.url, token := user.field("Token").input_value())
        expect(user.page.locator("dialog")).to_have_count(1)
        user.close()
        assert acme.infer("acme.net", IMAGE)["scaled"].flat[1] == 2
        rights = {"models": ["acme.*", "shop.*"], "bases": ["encoder"], "push": True}
        rights |= {"requests_per_second": 50, "max_bytes": 1 << 19}
        key = {"name": "acme", **rights, "expires": "2099-01-31T12:30:00Z"}
        assert server.client.keys() == [key]
        expect(user.cell("keys", "acme", "Expires")).to_have_text("2099-01-31 12:30 UTC")
        assert token not in user.page.content()

        user.open("Edit acme")
        user.type("Requests a second", "")
        user.confirm("Save", "Changed the key acme")
        assert server.client.keys() == [key | {"requests_per_second": None}]
        user.open("Edit acme")
        server.client.update_key("acme", push=False)
        user.press("Save")
        expect(user.dialog.locator("output")).to_contain_text("changed meanwhile")
        user.close()
        user.open("Revoke acme")
        user.confirm("Revoke", "Revoked the key acme")
        with pytest.raises(pw.Unauthorized):
            acme.models()

        for n in range(45):
            server.client.create_key(f"key-{n:02}", ["x"])
        names = user.page.locator("#keys td:first-child")
        for first in (0, 20):
            expect(names).to_have_text([f"key-{n:02}" for n in range(first, first + 20)])
            user.press("Next")
        expect(user.page.locator("#keys .pager")).to_contain_text("41\u201345 of 45")
        user.type(user.page.get_by_role("searchbox"), "Y-07")
        expect(names).to_have_text(["key-07"])


def test_usage_as_a_chart_and_as_csv(visit, tmp_path):
    today = int(time.time()) // DAY * DAY
    with closing(UsageLog(tmp_path)) as log:
        for hour, requests in ((today - 2 * DAY, 1), (today - DAY, 2), (today - DAY + HOUR, 2)):
            rows = [(hour, "acme", f"{n:04}", requests, 0, 10, 10**6) for n in range(4000)]
            log.replace_hour(hour, [*rows, (hour, "globex", "b", 7, 1, 0, 10**9)])
    with keyed_server(tmp_path) as server, visit(f"{server.url}/#/usage") as user:
        bars, total = user.page.locator(".columns i"), user.row("usage", "All").locator("td")
        expect(total).to_have_text(["All", "20,021", "3", "120,000", "15 s"])
        saved = user.save("Save as CSV", tmp_path).read_text()
        assert saved == run_shell("packwell usage --csv", server, tmp_path)
        assert saved.count("\n") == 1 + 3 * 4001 and ",'0007," in saved

        user.type("Key", "acme")
        expect(total).to_have_text(["All", "20,000", "0", "120,000", "12 s"])
        heights = [bar.evaluate("(bar) => bar.style.height") for bar in bars.all()]
        assert heights == ["0%"] * 4 + ["25%", "100%", "0%"]
        user.choose("Chart", "tokens")
        user.field("From").fill(time.strftime("%Y-%m-%d", time.gmtime(today - DAY)))
        expect(user.page.locator(".chart")).to_contain_text("Tokens in each hour, at most 40,000")
        expect(bars).to_have_count(48)
        user.assert_fits()
        user.type("Model", "<img src=x>&key=globex")
        expect(user.page.locator("#usage")).to_have_text("No calls were made then.")


def test_a_tenant_sees_its_own_part_and_nothing_else(visit, tmp_path):
    with keyed_server(tmp_path / "store") as server:
        folder, admin = adapter_folder(tmp_path / "spam"), server.client
        admin.push_model("encoder", bert_folder(tmp_path / "encoder"))
        admin.create_cache("globex.cache")
        with tenant(server, "globex", push=True, bases=["encoder"]) as globex:
            globex.push_adapter("globex.spam", folder)
            globex.classify("globex.spam", "a")
            globex.embed("encoder", "a")
        rights = {"push": True, "bases": ["encoder"], "requests_per_second": 2}
        with tenant(server, "acme", **rights) as acme, visit(server.url) as user:
            statuses = set()
            user.give_token(acme.token)
            user.page.on("response", lambda answer: statuses.add(answer.status))
            expect(user.page.locator("#rights")).to_contain_text("the key acme")
            expect(user.cell("registrations", "encoder:1", "Calls")).to_have_text("\u2013")
            expect(user.page.locator("h2:visible")).to_have_text(["Models and operators"])
            expect(user.page.locator("nav a:visible")).to_have_text(["Models", "Usage", "API"])
            user.open("encoder:1")
            expect(user.dialog.locator("button:visible")).to_have_text(["Close"])
            user.close()

            user.open("Upload a model")
            user.attach("A Hugging Face folder", folder)
            expect(user.field("Base")).to_have_value("encoder:1")
            expect(user.field("Cache")).to_have_count(0)
            user.confirm("Upload", "acme.spam version 1 is serving")
            user.open("Try acme.spam:1")
            user.activate(user.dialog.get_by_text("Compare with"))
            user.run("LABEL_2")
            expect(user.dialog).to_contain_text("None of them is suitable")
            assert all("PACKWELL_TOKEN" in code for code in user.written_calls())
            assert not re.search(f"globex|{acme.token}", user.page.content())
            user.close()
            user.open("acme.spam:1")
            offered = ["Promote…", "Download…", "Delete…", "Close"]
            expect(user.dialog.locator("button:visible")).to_have_text(offered)
            user.close()

            user.go_to("Usage")
            expect(user.cell("usage", "All", "Requests")).to_have_text("1")
            assert "globex" not in user.save("Save as CSV", tmp_path).read_text()
            assert 403 not in statuses

            admin.revoke_key("acme")
            user.go_to("Models")
            expect(user.dialog).to_contain_text("The token no longer works")
            assert not re.search(r"acme\.spam|encoder", user.page.content())
