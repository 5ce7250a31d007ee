"""Versions, deletions, caches and tokens in the console."""

import re

import pytest

from tests.ops.browser import expect
from tests.ops.console.user import assert_in_view, factors, shown_bytes, start_upload, variant
from tests.server.samples import IMAGE, create_upsampler, scaler
from tests.support.server import Server

pytestmark = pytest.mark.cluster


def test_a_hard_finalized_cache_leads_to_a_new_one(user, server):
    for before, after in (("open", "soft"), ("soft", "hard")):
        user.open("Finalize default")
        user.type("Type the cache's name", "defualt")
        user.press("Finalize")
        expect(user.dialog).to_contain_text("Type default to confirm")
        assert server.client.cache("default")["state"] == before
        user.type("Type the cache's name", "default")
        user.confirm("Finalize", f"{after}-finalized")
    expect(user.page.get_by_role("button", name="Finalize default")).to_have_count(0)

    start_upload(user, "net.onnx", b"no model")
    expect(user.dialog).to_contain_text("Every cache is hard-finalized")
    user.type("The new cache's name", "next")
    user.press("Upload")
    expect(user.dialog.locator("output")).to_contain_text("ONNX")
    assert [each["name"] for each in server.client.caches()] == ["default"]
    user.attach("Or files", {"net.onnx": scaler(2)})
    user.confirm("Upload", "net version 1 is serving")
    assert server.client.model("net")["cache"]["name"] == "next"


def test_unloading_loading_and_deleting(user, server):
    def ask(label, button, words):
        user.open(label, user.page.locator("#registrations"))
        user.open(button)
        expect(user.dialog).to_contain_text(words)

    for version in (1, 2, 3):
        server.client.push_model("net", scaler(version), version=version)
    create_upsampler(server.client, "up")
    ask("net:1", "Unload…", "any version of net")
    user.confirm("Unload", "net is unloaded")
    expect(user.cell("registrations", "net:3", "State")).to_have_text("unloaded")
    ask("net:1", "Load…", "serves it again")
    user.confirm("Load", "net is loaded")

    ask("net:2", "Delete this version…", "version 2 of net")
    user.page.keyboard.press("Enter")  # The focus is on Cancel.
    expect(user.page.locator("dialog")).to_have_count(1)
    assert factors(server) == [1, 2, 3]
    user.open("Delete this version…")
    user.confirm("Delete", "Deleted version 2 of net")
    assert factors(server) == [1, 3]

    ask("net:1", "Delete all versions…", "versions 1, 3 of net")
    server.client.push_model("net", scaler(4), version=4)
    server.client.promote("net", 3)
    server.client.delete_model("net", 1)
    user.press("Delete")
    expect(user.dialog).to_contain_text(re.compile("versions 3, 4 of net.*nothing was done"))
    assert factors(server) == [3, 4]
    user.confirm("Delete", "Deleted versions 3, 4 of net")
    assert server.client.models() == []
    ask("up", "Delete…", "the operator up")
    user.confirm("Delete")
    assert server.client.operators() == []


def test_the_life_of_a_cache(user, server):
    user.open("New cache…")
    user.type("Name", "default")
    user.type("Size limit", "1.5")
    user.press("Create")
    expect(user.dialog.locator("output")).to_have_text(
        "The cache default exists already. Choose another name."
    )
    user.type("Name", "staging")
    user.confirm("Create", "Created the cache staging")
    assert [each["max_bytes"] for each in server.client.caches()] == [None, 3 << 19]
    for typed, limit in (("", None), ("0.1", 104858), ("2", 2 << 20)):
        user.open("Limit staging")
        user.type("Size limit", typed)
        user.confirm("Set the limit")
        assert server.client.cache("staging")["max_bytes"] == limit
        user.open("Limit staging")
        expect(user.field("Size limit")).to_have_value(typed)
        user.close()

    kept = server.client.push_model("kept", variant(0, 1), cache="staging")["cache"]
    server.client.push_model("gone", variant(0, 2), cache="staging")
    server.client.delete_model("gone")
    unused = server.client.cache("staging")["bytes"] - kept["bytes"]
    user.open("Prune staging")
    expect(user.dialog).to_contain_text(f"1 entry of {shown_bytes(unused)}")
    user.confirm("Prune")
    assert server.client.cache("staging")["bytes"] == kept["bytes"]

    user.open("Delete staging")
    expect(user.dialog).to_contain_text("the cache staging, its counters, and 2 entries")
    user.press("Delete")
    expect(user.dialog.locator("output")).to_contain_text("in use by kept:1")
    server.client.delete_model("kept")
    user.confirm("Delete", "Deleted the cache staging")
    assert [each["name"] for each in server.client.caches()] == ["default"]


def test_a_mistyped_token_replaces_nothing(visit, tmp_path):
    tokens = {"PACKWELL_TOKEN": "reader", "PACKWELL_ADMIN_TOKEN": "admin"}
    with Server(tmp_path, env=tokens) as server, visit(server.url) as user:

        def answer(token, refusal=None):
            user.type("Token", token)
            user.press("Save")
            if refusal:
                expect(user.dialog.locator("output")).to_contain_text(refusal)

        expect(user.dialog).to_contain_text("This server needs a token")
        answer("wrong", "does not know that token")
        user.give_token(" reader ")
        expect(user.page.locator("#status")).to_have_text("Live")

        start_upload(user, "net.onnx", scaler(2))
        user.open("Upload")
        answer("reader", "not the admin's")
        answer("amdin", "does not know that token")
        user.close()
        expect(user.dialog.locator("output")).to_contain_text("PACKWELL_ADMIN_TOKEN")
        create_upsampler(server.client, "meanwhile")
        expect(user.row("registrations", "meanwhile")).to_be_visible()

        user.open("Upload")
        user.type("Token", "admin")
        user.confirm("Save", "net version 1 is serving")
        user.open("Token")
        answer("wrong", "does not know that token")
        user.page.reload()
        user.open("Try net:1")
        user.press("Run")
        expect(user.dialog).to_contain_text("Bearer $PACKWELL_TOKEN")
        assert "admin" not in user.dialog.text_content() and "reader" not in server.log
        user.close()

        user.open("Token")
        user.give_token("")
        expect(user.dialog).to_contain_text("This server needs a token")
        assert not re.search("net:1|meanwhile|default", user.page.content())


@pytest.mark.parametrize("reason", ["--read-only", "PACKWELL_ADMIN_TOKEN"])
def test_a_server_that_cannot_change_offers_no_change(visit, tmp_path, reason):
    with Server(tmp_path) as server:
        server.client.push_model("net", scaler(2))
    is_read_only = reason == "--read-only"
    flags, env = ([reason], {}) if is_read_only else ([], {"PACKWELL_TOKEN": "reader"})
    with Server(tmp_path, *flags, env=env) as server, visit(server.url) as user:
        if not is_read_only:
            user.give_token("reader")
        expect(user.page.locator("#refusal")).to_contain_text(reason)
        expect(user.page.locator("button:visible")).to_have_text(
            ["Token", "net:1", "Try", "default"]
        )
        user.open("net:1")
        expect(user.dialog.locator("button:visible")).to_have_text(["Download…", "Close"])


def test_promoting_rolling_back_and_downloading(user, server, tmp_path):
    def ask(label, button, words):
        user.open(label, user.page.locator("#registrations"))
        user.open(button)
        expect(user.dialog).to_contain_text(words)

    for version in (1, 2):
        server.client.push_model("net", scaler(version), version=version)
    ask("net:2", "Roll back…", "go to version 2 (takes x). They will go to version 1")
    server.client.push_model("net", scaler(3), version=3)
    user.press("Roll back")
    expect(user.dialog).to_contain_text(
        re.compile("go to version 3.* to version 2.*nothing was done")
    )
    user.confirm("Roll back", "Version 2 now answers")
    expect(user.cell("registrations", "net:3", "Type")).to_contain_text("not the default")
    ask("net:1", "Promote…", "will go to version 1")
    user.confirm("Promote", "Version 1 now answers")
    assert server.client.infer("net", IMAGE)["scaled"].flat[1] == 1
    start_upload(user, "net.onnx", scaler(4))
    user.open("Upload")
    user.confirm("Add a version", "version 4 is stored", "still go to version 1")
    ask("net:1", "Release each upload…", "each new upload")
    user.confirm("Release", "Version 4 now answers")
    assert server.client.model("net")["promoted"] is None

    ask("net:2", "Download…", "what was uploaded")
    saved = user.save("Download", tmp_path)
    assert (saved.name, saved.read_bytes()) == ("net-2.onnx", scaler(2))


def test_a_dialog_does_not_act_on_an_old_reading(user, server):
    client = server.client
    client.create_cache("staging")
    user.open("Limit staging")
    client.delete_cache("staging")
    user.press("Set the limit")
    expect(user.dialog.locator("output")).to_contain_text("The cache staging has been deleted")
    assert len(client.caches()) == 1
    user.close()

    for seed in range(3):
        client.push_model(f"net{seed}", variant(0, seed + 1))
    client.delete_model("net0")
    user.open("Prune default")
    expect(user.dialog).to_contain_text("1 entry")
    client.delete_model("net1")
    user.press("Prune")
    expect(user.dialog).to_contain_text(re.compile("2 entries.*nothing was done"))
    assert client.cache()["entries"] == 4
    user.confirm("Prune")
    assert client.cache()["entries"] == 2


def test_a_deletion_says_why_the_stored_bytes_stay_and_offers_to_prune(user, server):
    size = shown_bytes(server.client.push_model("net", variant(0, 1))["cache"]["bytes"])
    user.open("Limit default")
    user.type("Size limit", "0.1")
    expect(user.dialog.locator(".alarm")).to_contain_text(f"below the {size} in use")
    user.close()
    user.open("net:1", user.page.locator("#registrations"))
    user.open("Delete…")
    user.press("Delete")
    expect(user.notices).to_contain_text(f"keeps {size} of unused weights")
    expect(user.page.locator("#stored")).to_contain_text(f"{size} unused since a deletion Prune…")
    expect(user.page.locator("dialog")).to_have_count(0)
    user.open("Prune…", user.notices)
    user.confirm("Prune", "It holds 0 B")


def test_a_notice_covers_neither_the_changed_row_nor_the_focus(user, server):
    for n in range(12):
        server.client.create_cache(f"cache-{n:02}")
    expect(user.page.locator("#caches tbody tr")).to_have_count(13)
    for name in ("default", "cache-07"):
        user.open(f"Limit {name}")
        user.press("Set the limit")
        expect(user.notices).to_contain_text(f"The cache {name} has no limit")
        expect(user.page.get_by_role("button", name=f"Limit {name}")).to_be_focused()
        for button in user.row("caches", name).locator("td:last-child button").all():
            assert_in_view(button)
    for _ in range(12):
        user.page.keyboard.press("Tab")
        assert_in_view(user.page.locator(":focus"))


def test_a_double_click_opens_one_dialog(user, server):
    server.client.push_model("net", scaler(2))
    for name in ("net:1", "Try net:1", "Limit default", "Upload a model"):
        button = user.page.get_by_role("button", name=name, exact=True)
        if user.device == "keyboard":
            button.evaluate("(button) => [button.click(), button.click()]")  # Two quick Enters.
        else:
            button.dblclick()
        expect(user.dialog).to_be_visible()
        user.page.wait_for_timeout(300)
        expect(user.page.locator("dialog")).to_have_count(1)
        user.close()
