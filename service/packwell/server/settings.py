"""Declares everything that can be set on a server. Each field is a flag and a variable too."""

# ruff: noqa: RUF009  (_setting gives a dataclass field.)

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from packwell.errors import InvalidParameter

MIB = 1 << 20
GIB = 1 << 30
LEAST_PROGRESS = 1 << 16
"""A body or an answer that moves fewer bytes than this within its timeout has stalled."""
LOG_LEVELS = ("debug", "info", "warning", "error")

Value = TypeVar("Value")


def _setting(default: Value, help: str, *, secret: bool = False, **rules: Any) -> Value:
    """Declare a field of `Settings`. The command line makes its flag from `help` and `rules`."""
    return field(default=default, repr=not secret, metadata={"help": help, **rules})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds a server's settings. The limits on the queue and on plans apply to each worker."""

    store: Path = _setting(
        Path("packwell-store"), "The store's folder, made if it is missing.", folder=True
    )
    models: Path | None = _setting(None, "A folder of models to serve.", folder=True, exists=True)
    remote: str | None = _setting(
        None, "A bucket that hosts share, such as s3://BUCKET/PREFIX. The store is then its cache."
    )
    max_store_bytes: int | None = _setting(
        None, "With a remote, the store's size. Default: 80% of the room on its disk.", min=1
    )
    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: int = _setting(8080, "The port to listen on; 0 takes a free one.", min=0, max=65535)
    grpc_port: int | None = _setting(
        None, "A port for the protocol's gRPC service, which is otherwise off.", min=0, max=65535
    )
    workers: int = _setting(1, "Worker processes.", min=1, max=1024)
    threads: int | None = _setting(
        None, "Compute threads, divided among the workers. Default: the CPU quota.", min=1, max=1024
    )
    read_only: bool = _setting(False, "Never write to the store, and refuse changes.")
    scratch: Path | None = _setting(
        None, "Where a read-only server keeps rebuilt entries and counters.", folder=True
    )
    memory_budget: int | None = _setting(
        None, "Bytes that loaded models may hold. They then load on demand.", min=1
    )

    token: str | None = _setting(
        None, "The bearer token for inference, reading and metrics.", secret=True
    )
    admin_token: str | None = _setting(
        None, "The bearer token for changes. It is good for the rest too.", secret=True
    )
    allowed_hosts: str | None = _setting(
        None, "Host names, with commas between, by which requests without a token may come."
    )
    tls_cert: Path | None = _setting(
        None, "A PEM file of the certificate and its chain. Both ports then serve TLS.", file=True
    )
    tls_key: Path | None = _setting(None, "A PEM file of the certificate's private key.", file=True)

    usage_days: int | None = _setting(
        None, "Days for which usage is kept. Default: for good.", min=1, max=10**6
    )

    max_request_bytes: int = _setting(256 * MIB, "A tensor request, after decompression.", min=1)
    max_json_bytes: int = _setting(64 * MIB, "The JSON part of a request.", min=1)
    max_model_bytes: int = _setting(2 * GIB, "A model upload, after decompression.", min=1)
    max_run_bytes: int = _setting(GIB, "The outputs and scratch space of a request.", min=1)
    max_multiply_adds: int = _setting(10**13, "The multiply-adds of a request.", min=1)
    max_loop_iterations: int = _setting(10**6, "The turns of all loops in a request.", min=1)
    max_inputs: int = _setting(2048, "The texts, pictures or documents of a request.", min=1)
    max_characters: int = _setting(1 << 24, "The characters of a text.", min=1)
    max_input_tokens: int = _setting(300_000, "The tokens that a request's texts keep.", min=1)
    max_pixels: int = _setting(1 << 26, "The pixels of a picture.", min=1)
    max_models: int = _setting(256, "The models that one request may name.", min=1)
    max_batch_tokens: int = _setting(
        512, "The tokens that one run takes of the texts that wait, and at least one text.", min=1
    )
    max_queue: int = _setting(64, "Requests that may wait for a thread.", min=0)
    max_queue_bytes: int = _setting(2 * GIB, "What a worker holds for its clients.", min=1)
    max_plans: int = _setting(256, "Operator plans kept for reuse.", min=0)
    max_model_series: int = _setting(
        1000, "Models with metric series of their own.", min=0, max=10**5
    )
    max_connections: int = _setting(10_000, "Open connections. Past it, idle ones go.", min=1)

    # Longer than the 60 s after which common load balancers drop an idle connection, so that they
    # never send a request down one that this side has just closed.
    idle_timeout: int = _setting(75, "Seconds for which a connection may be idle.", min=1)
    header_timeout: int = _setting(10, "Seconds that a request's headers may take.", min=1)
    body_timeout: int = _setting(60, "Seconds for which a request's body may stall.", min=1)
    send_timeout: int = _setting(30, "Seconds for which an answer may go unread.", min=1)

    shutdown_delay: int = _setting(
        0, "Seconds to go on serving, unready, after SIGTERM, for a load balancer's sake.", min=0
    )
    drain_timeout: int = _setting(30, "Seconds that requests then have to finish.", min=1)
    log_level: str = _setting("info", "The least severe line to log.", choices=LOG_LEVELS)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            rules = setting.metadata
            if value is None:
                continue
            if "min" in rules and value < rules["min"]:
                raise InvalidParameter(
                    f"{setting.name} is {value}; it must be at least {rules['min']}"
                )
            if setting.name in NEVER_EMPTY and not str(value).strip():
                raise InvalidParameter(
                    f"{variable_for(setting.name)} is empty; give it a value, or leave it unset"
                )
        if self.remote and (self.models or self.read_only):
            raise InvalidParameter(
                "--remote goes with neither --models nor --read-only: push the models, "
                "or move a store into the bucket with `packwell backup`"
            )
        if self.max_store_bytes and not self.remote:
            raise InvalidParameter("--max-store-bytes needs --remote, from which to fetch again")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise InvalidParameter("TLS needs both --tls-cert and --tls-key, which may be one file")


SECRETS = frozenset(setting.name for setting in fields(Settings) if not setting.repr)
TLS_FILES = frozenset(("tls_cert", "tls_key"))
NEVER_EMPTY = SECRETS | TLS_FILES
"""To take an empty value of these for an unset one would leave the server unguarded."""


def flag_for(name: str) -> str:
    """Return the command line's flag for a setting."""
    return f"--{name.replace('_', '-')}"


def variable_for(name: str) -> str:
    """Return the name of the environment variable for a setting or for a flag."""
    return f"PACKWELL_{name.removeprefix('--').replace('-', '_').upper()}"
