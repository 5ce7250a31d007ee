"""The console's and the reference's files, offline and behind a prefix."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from packwell.server.console import FOLDER
from tests.ops.browser import expect
from tests.server.samples import assert_refused, scaler
from tests.support.server import Server

PREFIX = "/team/packwell"


def test_the_files_need_no_token_and_no_other_host(tmp_path):
    with Server(tmp_path, env={"PACKWELL_TOKEN": "secret"}) as server:
        wanted, seen = set(), {"index.html", "docs.html"}
        for page in map(server.http.get, ("/", "/docs")):
            assert page.headers["content-type"].startswith("text/html")
            assert "default-src 'self'" in page.headers["content-security-policy"]
            links = set(re.findall(r'(?:src|href)="(.*?)"', page.text)) - {"docs"}
            assert all(server.http.get(link).is_success for link in links)
            wanted |= set(re.findall(r'"console/([\w.]+)"', page.text))
        while wanted:
            seen.add(name := wanted.pop())
            file = server.http.get(f"/console/{name}").raise_for_status()
            assert ("javascript" in file.headers["content-type"]) == name.endswith(".js")
            assert not re.search(r"//(?!www\.w3\.org/2000/svg)\w+\.", file.text)
            wanted |= set(re.findall(r'"\./(.+\.js)"', file.text)) - seen
        assert seen == {path.name for path in FOLDER.iterdir()}
        for path in ("/console/nothing.js", "/console/%2e%2e/__init__.py", "/console/%00"):
            assert_refused(server.http.get(path), 404)
        assert_refused(server.http.post("/"), 405)


@contextmanager
def proxy_to(server):
    """It takes the prefix off, and tells the server nothing of it."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(PREFIX):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path, headers = self.path.removeprefix(PREFIX) or "/", self.headers.items()
            answer = server.http.request(self.command, path, content=body, headers=headers)
            self.send_response(answer.status_code)
            for header in answer.headers.items():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(answer.content)

        do_GET = do_POST = do_PUT = forward  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        proxy.shutdown()


@pytest.mark.cluster
def test_both_pages_work_behind_a_prefix(visit, server):
    with proxy_to(server) as url, visit(url) as user:  # Without its final slash, too.
        user.open("Upload a model")
        user.attach("ONNX file", {"net.onnx": scaler(2)})
        user.confirm("Upload", "net version 1 is serving")
        user.open("Try net:1")
        user.press("Run")
        expect(user.dialog).to_contain_text(f"curl '{url}/v2/models/net/versions/1/infer'")
        user.close()

        user.activate(user.page.get_by_role("link", name="API"))
        route = user.page.locator(".opblock", has=user.page.locator('[data-path="/api/v1/models"]'))
        route.locator(".opblock-summary-control").click()
        for button in ("Try it out", "Execute"):
            route.get_by_role("button", name=button).click()
        expect(route.locator(".request-url")).to_contain_text(f"{url}/api/v1/models")
        expect(route.locator(".live-responses-table")).to_contain_text('"net"')
        user.page.go_back()
