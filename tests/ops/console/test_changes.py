"""Uploads, deletions, caches and tokens in the console."""

import pytest

from tests.graph.models import Net
from tests.ops.browser import expect
from tests.ops.console.user import shown_bytes, variant
from tests.server.samples import IMAGE, create_upsampler, scaler
from tests.support.encoder import FEEDS, Encoder, assert_logits
from tests.support.server import Server

pytestmark = pytest.mark.cluster


def factors(server):
    versions = server.client.model("net")["versions"]
    return [server.client.infer("net", IMAGE, version=v)["scaled"].flat[1] for v in versions]


def start_upload(user, file, content):
    user.open("Upload a model")
    user.attach("ONNX file", {file: content})


def test_an_upload_never_replaces_a_version_unasked(user, server):
    server.client.push_model("net", scaler(1))
    start_upload(user, "net.onnx", scaler(3))
    server.client.push_model("net", scaler(2), version=2)
    user.confirm("Upload", "net version 3 is serving")
    assert factors(server) == [1, 2, 3]

    start_upload(user, "net.onnx", scaler(5))
    user.type("Version", "4")
    server.client.push_model("net", scaler(4), version=4)
    user.open("Upload")
    expect(user.dialog).to_contain_text("Version 4 of net exists")
    user.close()
    expect(user.dialog.locator("output")).to_contain_text("exists")
    assert factors(server) == [1, 2, 3, 4]
    user.open("Upload")
    user.confirm("Replace", "net version 4 is serving")
    assert factors(server) == [1, 2, 3, 5]


def test_a_name_changes_no_other_field_and_a_dialog_opens_empty(user, server):
    for cache in ("first", "second"):
        server.client.create_cache(cache)
    server.client.push_model("net", scaler(1), cache="first")
    start_upload(user, "My net (2).onnx", b"no model")
    expect(user.field("Name")).to_have_value("My-net-2")
    user.choose("Cache", "second")
    user.type("Version", "7")
    user.type("Name", "net ")
    user.press("Upload")
    expect(user.dialog.locator("output")).to_contain_text("ONNX")
    user.attach("ONNX file", {"other.onnx": scaler(2)})
    user.confirm("Upload", "net version 7 is serving")
    assert server.client.model("net")["cache"]["name"] == "second"

    user.open("Upload a model")
    expect(user.dialog.locator("output")).to_be_empty()
    expect(user.field("Version")).to_have_value("")
    user.attach("ONNX file", {"net.onnx": scaler(2)})
    user.confirm("Upload", "net version 8 is serving. Already packed: 1 of 1 entry")


def test_an_upload_that_fails_after_its_dialog_is_closed_says_so_as_text(user):
    net, held = Net(), []
    net.Relu(net.input(IMAGE))
    net.nodes[0].op_type = "<b>Bold</b>"
    user.page.route("**/api/v1/models/*?*", lambda route: held.append(route))
    start_upload(user, "<i>é.onnx", net.file("t0_0"))
    with user.page.expect_request(lambda request: request.method == "PUT"):
        user.press("Upload")
    user.close()
    expect(user.notices).to_contain_text("still under way")
    held[0].continue_()
    expect(user.notices.locator("p")).to_contain_text(["<b>Bold</b>"])
    expect(user.notices.locator("p")).to_have_count(1)
    assert user.notices.locator("b").count() == 0


def test_an_adapter(user, server, tmp_path):
    merged = Encoder().adapter(tmp_path)
    server.client.push_model("base", Encoder().content)
    files = {path.name.replace(".", " (1)."): path.read_bytes() for path in tmp_path.iterdir()}
    user.open("Upload a model")
    user.choose("A LoRA adapter", True)
    user.type("Name", "tenant")
    user.type("Base", "base:1")
    user.attach("adapter_config.json", {"adapter_config.json": files["adapter_config (1).json"]})
    user.press("Upload")
    expect(user.dialog).to_contain_text("adapter_model.safetensors is missing")
    user.attach("adapter_config.json", files)
    user.confirm("Upload", "tenant version 1 is serving")
    assert_logits(server.client.infer("tenant", FEEDS), merged.logits)
    user.open("tenant:1", user.page.locator("#registrations"))
    expect(user.dialog).to_contain_text("Adapter onbase:1")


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
    user.attach("ONNX file", {"net.onnx": scaler(2)})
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
    user.confirm("Delete")
    assert factors(server) == [4]
    ask("up", "Delete…", "the operator up")
    user.confirm("Delete")
    assert server.client.operators() == []


def test_the_life_of_a_cache(user, server):
    user.open("New cache…")
    user.type("Name", "default")
    user.type("Size limit", "1.5")
    user.press("Create")
    expect(user.dialog.locator("output")).to_contain_text("exists")
    user.type("Name", "staging")
    user.confirm("Create", "Created the cache staging")
    assert [each["max_bytes"] for each in server.client.caches()] == [None, 3 << 19]
    for typed, limit in (("", None), ("2", 2 << 20)):
        user.open("Limit staging")
        user.type("Size limit", typed)
        user.confirm("Set the limit")
        assert server.client.cache("staging")["max_bytes"] == limit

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
        answer(" reader ")
        expect(user.page.locator("#status")).to_have_text("Live")

        start_upload(user, "net.onnx", scaler(2))
        user.open("Upload")
        answer("reader", "can only read")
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


@pytest.mark.parametrize("reason", ["--read-only", "PACKWELL_ADMIN_TOKEN"])
def test_a_server_that_cannot_change_offers_no_change(visit, tmp_path, reason):
    with Server(tmp_path) as server:
        server.client.push_model("net", scaler(2))
    is_read_only = reason == "--read-only"
    flags, env = ([reason], {}) if is_read_only else ([], {"PACKWELL_TOKEN": "reader"})
    with Server(tmp_path, *flags, env=env) as server, visit(server.url) as user:
        if not is_read_only:
            user.type("Token", "reader")
            user.confirm("Save")
        expect(user.page.locator("#refusal")).to_contain_text(reason)
        expect(user.page.locator("button:visible")).to_have_text(["Token", "net:1", "Try"])
        user.open("net:1")
        expect(user.dialog.locator("button:visible")).to_have_text(["Close"])
