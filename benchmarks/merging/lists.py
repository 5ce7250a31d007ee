"""Times one text for a list of tenants, over the same text for one of them."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import orjson

import packwell as pw
from benchmarks.merging import contest
from benchmarks.merging.inputs import adapter_folder, fine_tune_folder, long_texts
from benchmarks.service.load_generator import Connection, Request
from benchmarks.timing import print_table, race

_TOKENS, _HEADS, _FINE_TUNES = 100, 100, 10


def _compare(
    options: Namespace, port: int, folders: Sequence[Path], encoder: Callable[[Path], pw.Encoder]
) -> list[str]:
    """Check the first, the middle and the last tenant's answers, and return a row's figures."""
    (text,), names = long_texts(1, _TOKENS), [folder.name for folder in folders]
    request = partial(Request.of_document, port, "/v1/classify", input=text)
    with closing(Connection(request(model=names))) as connection:
        results = orjson.loads(connection())["data"]
    assert [(each["model"], each["tokens"]) for each in results] == [(n, _TOKENS) for n in names]
    for place in {0, len(names) // 2, len(names) - 1}:
        expected = encoder(folders[place]).classify(text).probs
        np.testing.assert_allclose(
            results[place]["probs"], expected, rtol=0, atol=contest.OWN_TOLERANCE
        )
    with (
        closing(Connection(request(model=names[0]))) as one,
        closing(Connection(request(model=names))) as every,
    ):
        # Short turns cancel drift, and end before the server closes the idle connection.
        times = race({"one": one, "all": every}, 3 * options.rounds, min(options.seconds / 3, 1))
    milliseconds = (f"{seconds * 1e3:.1f}" for seconds in times.values())
    return [str(len(names)), *milliseconds, f"{times['all'] / times['one']:.2f}"]


def main(options: Namespace) -> None:
    work, cache = options.work, pw.WeightsCache()
    heads = [
        adapter_folder(work, f"head-{n}", n, modules=["pooler.dense"], labels=2 + n % 9)
        for n in range(min(_HEADS, options.tenants))
    ]
    fine_tunes = [
        fine_tune_folder(work, f"fine-tune-{n}", n, labels=2 + n % 9)
        for n in range(min(_FINE_TUNES, options.tenants))
    ]
    with contest.packwell(work, "lists") as server:
        contest.push_adapters(server, heads)
        known = contest.model_names(server)
        for folder in fine_tunes:
            if folder.name not in known:
                server.client.push_model(folder.name, folder)
        compare = partial(_compare, options, server.port)
        own_heads = compare(heads, partial(contest.adapted, work, cache=cache))
        own_layers = compare(fine_tunes, partial(pw.Encoder, cache=cache))
    print(f"\nOne text of {_TOKENS} tokens for a list of tenants\n")
    print_table(
        ["Tenants", "Count", "One ms", "All ms", "All over one", "Goal"],
        [
            ["Adapters of the head alone: a classifier, and LoRA on the pooler", *own_heads, "1.5"],
            ["Whole folders with their own two top layers and heads", *own_layers, "3"],
        ],
    )
