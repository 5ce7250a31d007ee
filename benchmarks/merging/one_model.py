"""Times one model's embeddings, beside servers that batch what waits."""

import sys
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial

import numpy as np

import packwell as pw
from benchmarks.merging import contest
from benchmarks.merging.contest import UNMERGED, Contender
from benchmarks.merging.inputs import BASE, base_folder, ctranslate2_folder, long_texts, short_texts
from benchmarks.peers.infinity import infinity
from benchmarks.service.load_generator import Request, load
from benchmarks.service.serving import peer
from packwell.operators import cpu_quota
from tests.support import published, zoo
from tests.support.server import Server

TEXTS = {
    "short": partial(short_texts, 1024),
    "128": partial(long_texts, 64, 128),
    "512": partial(long_texts, 64, 512),
}
_RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "ctranslate2": "CTranslate2"}
_BATCH_LIMITS = {"short": (8, 16, 32), "128": (1, 4), "512": (1, 2)}
_CHECKED_ANSWERS = {"short": 64, "128": 8, "512": 2}
_GOALS = {None: {1: 1.0, 32: 1.8}, "int8": {1: 1.0, 32: 1.7}}  # on short texts, by the clients
_BEFORE = "packwell, before"


def _requests(port: int, texts: Sequence[str], prefix: str = "") -> list[Request]:
    path = f"{prefix}/v1/embeddings"
    return [Request.of_document(port, path, model=BASE, input=text) for text in texts]


def _packwells(stack: ExitStack, options: Namespace) -> dict[str, Server]:
    store = f"one-model-{options.precision or 'f32'}"
    servers = {"packwell": contest.packwell(options.work, store, precision=options.precision)}
    if "unmerged" in options.contenders:
        servers[UNMERGED] = contest.packwell(options.work, store, "--max-batch-tokens", 1)
    if options.before:
        checkout = options.before.resolve()
        environment = {"PYTHONPATH": f"{checkout}/service:{checkout}/kernels"}
        servers[_BEFORE] = contest.packwell(
            options.work, f"before-{checkout.name}", env=environment
        )
    return {name: stack.enter_context(server) for name, server in servers.items()}


def _peers(stack: ExitStack, options: Namespace) -> dict[str, int]:
    """Start the chosen peers, and return their ports."""
    folder, ports = base_folder(options.work), {}
    for key, runtime in _RUNTIMES.items():
        if key in options.contenders:
            is_onnx = key != "ctranslate2"
            model = (
                published.exported("minilm.dynamo.sdpa")
                if is_onnx
                else ctranslate2_folder(options.work)
            )
            files = model, folder / "tokenizer.json"
            server = peer(runtime, *files, cpu_quota(), module="batching_peer")
            ports[runtime] = stack.enter_context(server)
    if "infinity" in options.contenders:
        try:
            ports["Infinity"] = stack.enter_context(infinity(folder, BASE, cpu_quota()))
        except zoo.Unavailable as reason:
            print(f"Infinity is left out: {reason}", file=sys.stderr)
    return ports


def _best_setting(port: int, kind: str, clients: int, seconds: float) -> tuple[int, int]:
    """Return the runs at once and the batch limit with which `batching_peer` is fastest."""
    if clients == 1:
        return 1, 1
    texts, rates = TEXTS[kind](), {}
    for runs in {1, cpu_quota()}:
        for limit in _BATCH_LIMITS[kind]:
            requests = _requests(port, texts, f"/{runs}/{limit}")
            time.sleep(0.1)  # The threads of the last setting spin for a while.
            load(requests, min(clients, runs * limit), 0)
            # More clients than fill the next batches would only make the trial longer.
            rates[runs, limit] = load(requests, min(clients, 2 * runs * limit), seconds)[0]
    return max(rates, key=rates.get)


def _compare(
    options: Namespace,
    servers: Mapping[str, Server],
    ports: Mapping[str, int],
    encoder: pw.Encoder,
    kind: str,
    clients: int,
) -> None:
    texts = TEXTS[kind]()
    ours = {name: Contender(_requests(s.port, texts), s) for name, s in servers.items()}
    peers = {}
    for name, port in ports.items():
        if name in _RUNTIMES.values():
            runs, limit = _best_setting(port, kind, clients, options.seconds / 2)
            requests = _requests(port, texts, f"/{runs}/{limit}")
            peers[f"{name}, {runs} at once of up to {limit}"] = Contender(requests)
        else:
            peers[name] = Contender(_requests(port, texts))
    contenders = ours | peers
    for contender in contenders.values():
        load(contender.requests, clients if kind == "short" else min(clients, 2), 0.3)
    # Many clients' texts of 512 tokens take several seconds, however short the round.
    is_slow = kind == "512" and clients > 8
    for _ in range(min(options.rounds, 2) if is_slow else options.rounds):
        for contender in contenders.values():
            contender.play(clients, options.seconds)

    expected = cache(encoder.embed)
    for name, contender in contenders.items():
        is_exact = name in ours and name != _BEFORE
        tolerance = contest.INT8_PEER_TOLERANCE if options.precision else contest.PEER_TOLERANCE
        tolerance = contest.OWN_TOLERANCE if is_exact else tolerance
        answered = list(contender.answered())
        for place, result in answered[:: -(-len(answered) // _CHECKED_ANSWERS[kind])]:
            np.testing.assert_allclose(
                result["embedding"], expected(texts[place]), rtol=0, atol=tolerance, err_msg=name
            )

    size = "4 to 12 words" if kind == "short" else f"{kind} tokens"
    who = "1 client" if clients == 1 else f"{clients} clients"
    contest.print_rates(f"One model, {who}, texts of {size}", contenders)
    if peers:
        ratio = max(ours["packwell"].rates) / max(max(each.rates) for each in peers.values())
        goal = _GOALS[options.precision].get(clients) if kind == "short" else None
        print(f"\nOurs over the fastest peer: {ratio:.2f}", f"(goal: {goal})" if goal else "")


def main(options: Namespace) -> None:
    encoder = pw.Encoder(base_folder(options.work), precision=options.precision)
    with ExitStack() as stack:
        servers, ports = _packwells(stack, options), _peers(stack, options)
        for kind in options.texts:
            if kind != "short":
                body = {"model": BASE, "input": TEXTS[kind]()[0]}
                usage = servers["packwell"].http.post("/v1/embeddings", json=body).json()["usage"]
                assert usage["prompt_tokens"] == int(kind), usage
            for clients in options.clients:
                _compare(options, servers, ports, encoder, kind, clients)
