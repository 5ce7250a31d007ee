"""Makes adapters with PEFT: `python -m tests.support.peft_adapters FOLDER NAME...`.

Each folder also gets `expected.npz`: PyTorch's outputs with the adapter and without it, for the
second saved inputs of the base's exports.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import torch

from tests.support.export import SOURCES, Wrapper, load
from tests.support.published import ADAPTERS


def build(name: str, folder: Path) -> None:
    key, options = ADAPTERS[name]
    source, partial = SOURCES[key], folder / f".{name}"
    model = load(source, "eager")
    inputs = [torch.from_numpy(array) for array in source.inputs(2).values()]
    with torch.no_grad():
        plain, *_ = Wrapper(model, source).eval()(*inputs)
        adapted = peft.get_peft_model(model, peft.LoraConfig(**options))
        for weights in (each for each in adapted.parameters() if each.requires_grad):
            weights += 0.06 * torch.randn_like(weights)  # lora_B starts at zero.
        expected, *_ = Wrapper(adapted.base_model.model, source).eval()(*inputs)
    adapted.save_pretrained(partial)
    np.savez(partial / "expected.npz", plain=plain, adapted=expected)
    shutil.move(partial, folder / name)


if __name__ == "__main__":
    for each in sys.argv[2:]:
        build(each, Path(sys.argv[1]))
