"""The console: its files, and its behaviour in Chromium."""

import re

import numpy as np
import pytest

from packwell.server.console import FOLDER
from packwell.store import Store
from tests.graph.models import Net
from tests.ops.browser import chromium, console, expect
from tests.server.samples import IMAGE, WEIGHTS, assert_refused, create_upsampler, scaler
from tests.support.server import Server

HOSTILE = '<img src=x onerror="window.hit=1"></bdi><script>window.hit=1</script>&amp;\u202e$&'


def variant(backbone, head, input_name="x"):
    """A model of two layers, whose weights the two seeds choose."""
    net = Net()
    x = net.input(np.zeros((1, 64, 4, 4), np.float32), input_name)
    for seed, shape in ((backbone, (64, 64, 3, 3)), (head, (16, 64, 1, 1))):
        x = net.Relu(net.Conv(x, np.random.default_rng(seed).random(shape, np.float32)))
    return net.file(x)


@pytest.fixture
def server(browser, tmp_path):
    with Server(tmp_path / "store") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_the_files_need_no_token_and_no_other_host(tmp_path):
    with Server(tmp_path, env={"PACKWELL_TOKEN": "secret"}) as server:
        page = server.http.get("/")
        assert page.headers["content-type"].startswith("text/html")
        assert "default-src 'self'" in page.headers["content-security-policy"]
        wanted, seen = set(re.findall(r'"console/([\w.]+)"', page.text)), {"index.html"}
        while wanted:
            seen.add(name := wanted.pop())
            file = server.http.get(f"/console/{name}").raise_for_status()
            assert ("javascript" in file.headers["content-type"]) == name.endswith(".js")
            assert not re.search(r"//(?!www\.w3\.org/2000/svg)\w+\.", page.text + file.text)
            wanted |= set(re.findall(r'from "\./(.+)"', file.text)) - seen
        assert seen == {path.name for path in FOLDER.iterdir()}
        for path in ("/console/nothing.js", "/console/%2e%2e/__init__.py", "/console/%00"):
            assert_refused(server.http.get(path), 404)
        assert_refused(server.http.post("/"), 405)


@pytest.mark.cluster
def test_figures_follow_the_server(browser, server):
    with console(browser, server) as page:
        expect(page.locator("#sharing")).to_contain_text("No weights yet")
        for name in ("a", "b", "c"):
            server.client.push_model(name, scaler(2))
        server.client.push_model("d", scaler(3))
        for _ in range(5):
            server.client.infer("c", IMAGE)
        saved = server.client.cache("default")["bytes_saved"]
        expect(page.locator("#hits")).to_contain_text("50%2 hits, 2 misses")
        expect(page.locator("#saved b")).to_have_text(f"{saved} B")
        expect(page.locator("#latency b")).to_have_text(re.compile(r"[\d.]+ m?s"))
        expect(page.locator("#sharing")).to_contain_text("Sharing nothing: 1 name")
        busiest = page.locator("#served tbody tr").first.locator("td")
        expect(busiest).to_contain_text(["c", "model, v1", "ready", "B", "5", "0", "s", "s"])

        server.client.delete_model("d")
        server.client.unload("a")
        expect(page.locator("#sharing")).to_contain_text("Unused:")
        expect(page.locator("#served")).to_contain_text("unloaded")
        server.stop()
        expect(page.locator("#status")).to_have_text("The server does not answer")


@pytest.mark.cluster
def test_variants_line_up_under_what_they_share(browser, server):
    for n in range(1, 21):
        server.client.push_model(f"net-{n}", variant(0, n))
    with console(browser, server) as page:
        rows = page.locator(".map .row:not(.stored)")
        expect(rows.locator(".name")).to_have_text([f"net-{n}:1" for n in range(1, 21)])
        expect(page.locator(".stored")).to_contain_text("shared by 20")

        def extents(blocks):
            return [(box["x"], box["width"]) for box in (b.bounding_box() for b in blocks.all())]

        ((left, width),) = set(extents(rows.locator(".swatch:not(.own)")))
        heads = extents(rows.locator(".own"))
        backbone, *others = sorted((e["bytes"] for e in server.client.entries()), reverse=True)
        step = width * others[0] / backbone
        expected = [(left + width + n * step, step) for n in range(20)]
        np.testing.assert_allclose(heads, expected, atol=1)

        rows.get_by_role("button", name="net-7:1").click()
        expect(page.locator("#details")).to_contain_text("with net-1:1, net-2:1")


@pytest.mark.cluster
def test_thousands_of_operators_make_a_short_page(browser, tmp_path):
    with Store(tmp_path) as store:
        for n in range(2400):
            weights = WEIGHTS + (0 if n < 1500 else 1 + n % 100 if n < 2100 else n)
            store.put_operator(f"tenant-{n}", "deconvolution2d", {}, {"weights": weights})
    with Server(tmp_path) as server, console(browser, server) as page:
        expect(page.locator(".map .row:not(.stored)")).to_have_text(["tenant-0+1,499"])
        expect(page.locator("#sharing")).to_contain_text("Sharing nothing: 300 names")
        assert page.locator("main *").count() < 600
        page.get_by_role("button", name="93 more groups").click()
        expect(page.locator(".family")).to_have_count(32)

        page.get_by_role("searchbox").fill("TENANT-1234")
        expect(page.locator(".map .label")).to_contain_text(["tenant-1234", "tenant-0+1,498"])
        expect(page.locator("#served tbody tr")).to_have_count(1)
        page.get_by_role("button", name="1,498 more names").click()
        expect(page.locator(".map .name")).to_have_count(96)


@pytest.mark.cluster
def test_a_failed_operator_comes_first_and_says_why(browser, server):
    create_upsampler(server.client, "victim")
    server.client.create_operator("pool", "max_pooling2d", pool_size=2)
    server.stop()
    for path in (*server.store.glob("sources/*"), *server.store.glob("caches/*/entries/*/*")):
        path.unlink()
    with console(browser, server.start()) as page:
        expect(page.locator("#served .badge")).to_have_text(["failed", "ready"])
        for name, fact in (("victim", "cannot be restored"), ("pool", "pool_size 2,2")):
            page.locator("#served").get_by_role("button", name=name).click()
            expect(page.locator("#details")).to_contain_text(fact)
            page.keyboard.press("Escape")


@pytest.mark.cluster
def test_hostile_names_are_text(browser, server):
    server.client.push_model("__proto__", variant(0, 1, HOSTILE))
    create_upsampler(server.client, "constructor" + "W" * 117)
    unsupported = Net()
    unsupported.Relu(unsupported.input(IMAGE))
    unsupported.nodes[0].op_type = "<b>Bold</b>"
    upload = {"name": "<i>é.onnx", "mimeType": "", "buffer": unsupported.file("t0_0")}
    with console(browser, server) as page:
        page.locator("#served").get_by_role("button", name="__proto__").click()
        assert page.locator("#details bdi").first.text_content() == HOSTILE
        page.keyboard.press("Escape")

        page.get_by_role("button", name="Upload a model").click()
        page.get_by_label("ONNX file").set_input_files(upload)
        page.locator("#upload").get_by_role("button", name="Upload").click()
        expect(page.locator("#upload output")).to_contain_text("<b>Bold</b>")
        assert page.locator("dialog :is(img, script, output b)").count() == 0
        assert page.evaluate("window.hit") is None
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.cluster
def test_finalization_needs_the_caches_name(browser, server):
    with console(browser, server) as page:
        dialog = page.locator("#finalize")
        for before, after in (("open", "soft"), ("soft", "hard")):
            page.get_by_role("button", name="Finalize…").click()
            for typed in ("", "defualt", "default"):
                assert server.client.cache("default")["state"] == before
                dialog.get_by_label("Type the cache's name").fill(typed)
                dialog.get_by_role("button", name="Finalize").click()
            expect(page.locator("#caches .badge")).to_have_text(after)
        assert server.metric("packwell_requests_total", method="POST") == 2
        expect(page.locator("#caches button")).to_have_count(0)


@pytest.mark.cluster
def test_it_asks_for_each_token_when_an_upload_needs_it(browser, tmp_path):
    tokens = {"PACKWELL_TOKEN": "reader", "PACKWELL_ADMIN_TOKEN": "admin"}
    file = tmp_path / "My net (2).onnx"
    # Large enough for the refusal to come while the body is still being sent.
    file.write_bytes(scaler(2, channels=2048))
    with Server(tmp_path / "store", env=tokens) as server, console(browser, server) as page:

        def answer(reason, token):
            expect(page.locator("#token-reason")).to_contain_text(reason)
            page.locator("#token input").fill(token)
            page.keyboard.press("Enter")

        answer("needs a token", "wrong")
        answer("does not know that token", "reader")
        expect(page.locator("#status")).to_have_text("Live")

        for version, packed in ((1, 0), (2, 1)):
            page.get_by_role("button", name="Upload a model").click()
            page.get_by_label("ONNX file").set_input_files(file)
            page.locator("#upload").get_by_role("button", name="Upload").click()
            if version == 1:
                answer("needs the admin token", "admin")
            done = f"My-net-2 version {version} is serving. Already packed: {packed} of 1 layer"
            expect(page.locator("#upload output")).to_contain_text(done)
            expect(page.locator("#served")).to_contain_text(f"v{version}")
            page.keyboard.press("Escape")
        page.reload()
        expect(page.locator(".map .name")).to_have_text(["My-net-2:1", "My-net-2:2"])
        assert "reader" not in server.log
