"""A random PEFT configuration, on any export of its base, agrees with PEFT or is refused."""

import os
import random
from collections import Counter
from itertools import product

import pytest

from tests.models.against_peft.adapters import REFUSALS, random_options, train
from tests.models.against_peft.families import EXPORTERS, FAMILIES, STEPS

ADAPTERS = int(os.environ.get("ADAPTERS", 1000))


def check_random_adapter(seed, folder, exports):
    """Return how many of the `exports` took the adapter, and how many refused it."""
    rng, outcomes = random.Random(seed), Counter()
    family = list(FAMILIES)[seed % len(FAMILIES)]
    while True:
        options = random_options(family, rng)
        if exports is QUICK:
            options["trained_base"] = True
        try:
            adapter = train(family, folder, **options)
            break
        except (KeyError, TypeError, ValueError):
            continue  # PEFT refuses it, as when a name also matches a module that is not linear.
    for export in exports:
        try:
            assert adapter.error(*export) < 1, (family, export, options)
            outcomes["agreed"] += 1
        except REFUSALS:
            outcomes["refused"] += 1
    return outcomes


QUICK = list(product(EXPORTERS, STEPS))
ALL = list(product(EXPORTERS, STEPS, [False, True]))


@pytest.mark.peft
@pytest.mark.parametrize("seed", range(2 * len(FAMILIES)))
def test_random_adapters(seed, tmp_path):
    assert check_random_adapter(seed, tmp_path, QUICK).total() == len(QUICK)


@pytest.mark.soak
def test_many_more_random_adapters(tmp_path):
    outcomes = Counter()
    for seed in range(1000, 1000 + ADAPTERS):
        exports = random.Random(seed).sample(ALL, 4)
        outcomes += check_random_adapter(seed, tmp_path / str(seed), exports)
    print(outcomes)
    assert outcomes["agreed"] > ADAPTERS
