"""The console's and the reference's files, offline and behind nginx."""

import re
import socket
from contextlib import contextmanager
from urllib.parse import urljoin

import pytest

from packwell.server.console import FOLDER
from tests.formats.huggingface.small_bert import bert_folder
from tests.ops.browser import expect
from tests.ops.console.user import start_upload
from tests.ops.support import free_port, program, run, running, shell_environment
from tests.server.samples import assert_refused
from tests.server.tenants.support import ADMIN
from tests.support.server import Server, wait_until

PREFIX = "/team/packwell"
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    server {
        listen 127.0.0.1:%(port)d;
        root .;
        default_type text/html;
        location /team/packwell/ {
            if (-f $document_root/signed-out) { return 200 "<h1>Sign in</h1>"; }
            proxy_pass %(server)s/;
            proxy_set_header X-Forwarded-For $remote_addr;
            client_max_body_size 512k;
        }
    }
}
"""


def test_the_files_need_no_token_and_no_other_host(tmp_path):
    with Server(tmp_path, env={"PACKWELL_TOKEN": "secret"}) as server:
        wanted, seen = set(), {"index.html", "docs.html"}
        for page in map(server.http.get, ("/", "/docs")):
            assert page.headers["content-type"].startswith("text/html")
            assert "default-src 'self'" in page.headers["content-security-policy"]
            links = set(re.findall(r'(?:src|href)="(.*?)"', page.text)) - {
                "docs",
                "#/models",
                "#/usage",
                "#/keys",
            }
            assert all(server.http.get(link).is_success for link in links)
            wanted |= set(re.findall(r'"console/((?!swagger)[\w./]+)"', page.text))
        while wanted:
            seen.add(name := wanted.pop())
            file = server.http.get(f"/console/{name}").raise_for_status()
            assert ("javascript" in file.headers["content-type"]) == name.endswith(".js")
            assert not re.search(r"//(?!www\.w3\.org/2000/svg)\w+\.", file.text)
            imported = re.findall(r'"(\.\.?/.+\.js)"', file.text)
            wanted |= {urljoin(name, each) for each in imported} - seen
        assert seen == {str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.*")}
        for near, page in (("/docs/", "/docs"), ("/console", "/"), ("/console/", "/")):
            assert server.http.get(near, follow_redirects=True).url.path == page
        for path in ("/console/nothing.js", "/console/%2e%2e/__init__.py", "/console/%00"):
            assert_refused(server.http.get(path), 404)
        assert_refused(server.http.post("/"), 405)


@contextmanager
def nginx_before(server, folder):
    """It takes the prefix off, and tells the server nothing of it."""
    port = free_port()
    (folder / "nginx.conf").write_text(NGINX % {"port": port, "server": server.url})
    command = [program("nginx", "nginx-light"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with running(command, log := folder / "nginx.log") as nginx:

        def listens():
            assert nginx.poll() is None, log.read_text()
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", port))

        wait_until(listens, "nginx")
        yield f"http://127.0.0.1:{port}{PREFIX}"


@pytest.mark.cluster
def test_both_pages_work_behind_nginx_with_a_prefix(visit, tmp_path):
    with (
        Server(tmp_path / "store", env=ADMIN) as server,
        nginx_before(server, tmp_path) as url,
        visit(url) as user,  # Without its final slash, too.
    ):
        user.open("Token")
        user.give_token(token := ADMIN["PACKWELL_ADMIN_TOKEN"])
        start_upload(user, "large.onnx", bytes(1 << 20))
        user.press("Upload")
        expect(user.dialog).to_contain_text("A proxy refused this as too large")
        user.attach("A Hugging Face folder", bert_folder(tmp_path / "encoder"))
        user.confirm("Upload", "encoder version 1 is serving")
        user.open("Try encoder:1")
        user.run("cosine")
        curl, _ = user.written_calls()
        assert f"curl '{url}/v1/embeddings'" in curl
        assert "embedding" in run("sh", "-c", curl, env=shell_environment(PACKWELL_TOKEN=token))
        user.close()
        user.go_to("Usage")
        assert ",encoder,2," in user.save("Save as CSV", tmp_path).read_text()

        (tmp_path / "signed-out").touch()
        expect(user.page.locator("#outage")).to_contain_text("such as a sign-in page")
        (tmp_path / "signed-out").unlink()

        with user.page.expect_navigation(url=f"{url}/docs"):
            user.go_to("API")
        user.page.goto(f"{url}/docs/")
        route = user.page.locator(".opblock", has=user.page.locator('[data-path="/api/v1/models"]'))
        route.locator(".opblock-summary-control").click()
        for button in ("Try it out", "Execute"):
            route.get_by_role("button", name=button).click()
        expect(route.locator(".request-url")).to_contain_text(f"{url}/api/v1/models")
        expect(route.locator(".live-responses-table")).to_contain_text('"encoder"')

        user.page.goto(url)
        expect(user.page.locator("#status")).to_have_text("Live")
        server.stop()
        expect(user.page.locator("#outage")).to_contain_text("status 502: it cannot reach")
