"""Servers with an admin token, and clients with tenants' keys."""

from contextlib import contextmanager

import httpx

import packwell as pw
from tests.support.server import PATIENCE, Server

ADMIN = {"PACKWELL_ADMIN_TOKEN": "admin-secret"}


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def keyed_server(store, *flags, **options):
    return Server(store, "--grpc-port", 0, *flags, env=ADMIN, **options)


def tenant(server, name, *patterns, **rights):
    """A client with a new key, by default for the names `NAME.*`. Its `token` is at hand."""
    token = server.client.create_key(name, patterns or [f"{name}.*"], **rights)["token"]
    client = pw.Client(server.url, token)
    client.token = token
    return client


@contextmanager
def one_connection_for_each_worker(server, token):
    """Yield an httpx client for each worker, found by the process that logs its request."""
    by_worker, opened = {}, []
    while len(by_worker) < len(server.worker_pids):
        assert len(opened) < 500
        http = httpx.Client(
            base_url=server.url, headers=bearer(token), timeout=PATIENCE, trust_env=False
        )
        opened.append(http)
        request_id = http.get("/v2").headers["x-request-id"]
        http.get("/v2/health/live")  # By its answer, the first has been logged.
        (line,) = (e for e in server.events("request") if e["request_id"] == request_id)
        by_worker.setdefault(line["pid"], http)
    try:
        yield list(by_worker.values())
    finally:
        for http in opened:
            http.close()
