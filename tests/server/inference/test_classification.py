"""Classification gives each row's best classes, within a run's budget."""

import numpy as np
import pytest

import packwell as pw
from packwell.operators.budget import Meter
from packwell.server.inference.classification import top_classes
from tests.graph.models import noise


@pytest.mark.parametrize(
    ("shape", "count"), [((70_000,), 70_000), ((9000, 20), 3), ((2, 70_000), 1), ((0, 5), 2)]
)
def test_blocks_give_what_one_sort_gives(shape, count):
    scores = noise(*shape)
    order = np.argsort(-scores, kind="stable")[..., :count]
    texts = top_classes(scores, count, ["zero"], Meter(pw.Budget()))
    best = np.take_along_axis(scores, order, -1)
    expected = [
        f"{score:f}:{index}" + (":zero" if index == 0 else "")
        for score, index in zip(best.ravel().tolist(), order.ravel().tolist(), strict=True)
    ]
    assert (texts.shape, texts.ravel().tolist()) == (order.shape, expected)


@pytest.mark.parametrize(("width", "count"), [(1_000_000, 1), (100_000, 100_000)])
def test_the_sort_and_the_texts_are_charged_before_they_are_made(width, count):
    with pytest.raises(pw.TooLarge):
        top_classes(noise(width), count, (), Meter(pw.Budget(bytes=16 << 20)))


def test_it_ends_when_its_run_is_cancelled():
    (cancellation := pw.Cancellation()).cancel()
    with pytest.raises(pw.Cancelled):
        top_classes(noise(5), 2, (), Meter(pw.Budget(cancellation=cancellation)))
