"""S3 servers on loopback, behind a proxy that can delay, fail and cut off their answers."""

import http.client
import random
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import httpx

from tests.support.server import clean_environment, wait_until

BUCKET, USER, PASSWORD = "models", "packwell", "not-a-secret"


def credentials(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_REGION": "us-east-1",
    }


def new_url():
    return f"s3://{BUCKET}/{uuid4().hex}"


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _running(command, port, path, **env):
    def answers():
        assert process.poll() is None, f"{command[0]} has ended"
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).is_success

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=clean_environment(**env), **quiet) as process:
        try:
            wait_until(answers, command[0])
            yield
        finally:
            process.kill()


@contextmanager
def moto():
    """Yield the port of moto's server."""
    port = _free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with _running(command, port, "/"):
        httpx.put(f"http://127.0.0.1:{port}/{BUCKET}", trust_env=False).raise_for_status()
        yield port


@contextmanager
def minio(folder):
    """Yield the port of a MinIO server, which must be on the PATH."""
    port = _free_port()
    (folder / BUCKET).mkdir(parents=True)
    command = ["minio", "server", str(folder), "--address", f"127.0.0.1:{port}"]
    command += "--certs-dir", str(folder.with_name("certificates"))
    settings = {"ROOT_USER": USER, "ROOT_PASSWORD": PASSWORD, "UPDATE": "off", "BROWSER": "off"}
    env = {f"MINIO_{name}": value for name, value in settings.items()}
    with _running(command, port, "/minio/health/cluster", **env):
        yield port


class Proxy(ThreadingHTTPServer):
    """Passes requests on. `fault(method, path)` may name what happens to one.

    It may "fail" or "deny" it, "delay" it, "lose" its whole answer, or "cut" half of that.
    moto tests and sets in two steps, so with `orders_writes` conditional ones go one at a time.
    """

    request_queue_size = 128

    def __init__(self, port, *, orders_writes=True):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target, self.env = port, credentials(self.server_port)
        self.write_lock = threading.Lock() if orders_writes else nullcontext()
        self.fault = lambda method, path: None
        self.drops_conditions = False
        self.requests = Counter()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Say nothing of a client that was killed."""


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy, size = self.server, int(self.headers.get("content-length", 0))
        body = self.rfile.read(size)
        proxy.requests[self.command] += 1
        fault = proxy.fault(self.command, self.path)
        if fault == "delay":
            time.sleep(random.uniform(0, 0.2))
        if fault == "deny":
            reason = b"<Error><Code>AccessDenied</Code></Error>"
            return self.answer(403, [("content-length", str(len(reason)))], reason)
        if fault == "fail" or len(body) < size:
            self.close_connection = True
            return self.answer(503, [("content-length", "0"), ("connection", "close")], b"")
        if proxy.drops_conditions:
            del self.headers["if-none-match"]
        connection = http.client.HTTPConnection("127.0.0.1", proxy.target)
        with proxy.write_lock if "if-none-match" in self.headers else nullcontext():
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            content = response.read()
        connection.close()
        own = {"connection", "transfer-encoding"}
        headers = [pair for pair in response.getheaders() if pair[0].lower() not in own]
        if not response.getheader("content-length"):
            headers.append(("content-length", str(len(content))))
        self.close_connection = fault in ("lose", "cut")
        if fault != "lose":
            sent = len(content) // 2 if fault == "cut" else None
            self.answer(response.status, headers, content[:sent])
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward  # noqa: N815

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
