"""Real exports that differ in one tensor share an import only where that changes nothing."""

from collections import Counter
from itertools import product

import pytest

from tests.models.against_peft.adapters import train
from tests.models.against_peft.families import EXPORTERS, STEPS, TRANSFORMERS, exported, inputs_of
from tests.store.loading.shared_imports import check_changed_tensors


def check_export(family, exporter, step, folder, count):
    saved = ["LayerNorm", "norm", "layernorm", "ln_f"]
    targets = TRANSFORMERS[family].usual_targets
    adapter = train(family, folder / "adapter", target_modules=targets, modules_to_save=saved)
    content = exported(family, exporter, step).read_bytes()
    feeds = {name: x.numpy() for name, x in inputs_of(family).items()}
    return check_changed_tensors(content, feeds, folder / "store", 0, count, adapter.folder)


@pytest.mark.peft
@pytest.mark.parametrize(
    "export", ["bert dynamo plain", "albert legacy quantized", "gpt2 legacy extended"]
)
def test_exports(export, tmp_path):
    assert check_export(*export.split(), tmp_path, 25)["shared"] > 0


@pytest.mark.soak
def test_all_exports(tmp_path):
    counts = Counter()
    for number, export in enumerate(product(TRANSFORMERS, EXPORTERS, STEPS)):
        counts += check_export(*export, tmp_path / str(number), 20)
    print(counts)
    assert counts["shared"] > counts.total() // 4
