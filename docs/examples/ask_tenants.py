"""Calls each tenant, and prints what it costs: `python ask_tenants.py MODEL TEXT`."""

import os
import sys

import numpy as np
from transformers import AutoTokenizer

import packwell as pw

repository, text = sys.argv[1:]
tokens = dict(AutoTokenizer.from_pretrained(repository)([text], return_tensors="np"))
with pw.Client(os.environ.get("PACKWELL_URL", "http://127.0.0.1:8080")) as client:
    for model in client.models():
        if "adapter" in model:
            ((no, yes),) = client.infer(model["name"], tokens)["logits"]
            own = model["cache"]["bytes"] - model["cache"]["bytes_shared"]
            print(f"{model['name']:9} {1 / (1 + np.exp(no - yes)):4.0%}  {own / 2**20:.2f} MiB")
    base, saved = client.model("encoder")["cache"]["bytes"], client.cache()["bytes_saved"]
    print(f"{base / 2**20:.0f} MiB for the base, {saved / 2**20:.0f} MiB saved")
