"""Runs PEFT's mixed batches: python -m benchmarks.peers.peft_peer BASE N ADAPTER...

It reads lines of JSON, each a batch of [the name of an adapter's folder, text], and answers each
with a line of the probabilities. PyTorch has N threads. PEFT cannot mix heads of different sizes,
so they are applied here, to the pooled rows.
"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file


def main(base: str, threads: str, *adapters: str) -> None:
    torch.set_num_threads(int(threads))
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model, heads = transformers.AutoModel.from_pretrained(base), {}
    for folder in map(Path, adapters):
        config = peft.LoraConfig.from_pretrained(folder)
        config.task_type = config.modules_to_save = config.base_model_name_or_path = None
        if heads:
            model.add_adapter(folder.name, config)
        else:
            model = peft.get_peft_model(model, config, folder.name)
        saved = load_file(folder / "adapter_model.safetensors")
        head = "base_model.model.classifier"
        heads[folder.name] = saved.pop(f"{head}.weight"), saved.pop(f"{head}.bias")
        factors = {name.replace(".bert.", "."): tensor for name, tensor in saved.items()}
        peft.set_peft_model_state_dict(model, factors, folder.name)
    model.eval()
    with torch.inference_mode():
        for line in sys.stdin:
            names, texts = map(list, zip(*json.loads(line), strict=True))
            inputs = tokenizer(texts, padding=True, return_tensors="pt")
            pooled = model(**inputs, adapter_names=names).pooler_output
            probs = [
                torch.nn.functional.linear(row, *heads[name]).softmax(0).tolist()
                for name, row in zip(names, pooled, strict=True)
            ]
            print(json.dumps(probs), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
