"""Calls each tenant, and prints what it costs: `python ask_tenants.py TEXT`."""

import os
import sys

import packwell as pw

(text,) = sys.argv[1:]
with pw.Client(os.environ.get("PACKWELL_URL", "http://127.0.0.1:8080")) as client:
    for model in client.models():
        if "adapter" in model:
            answer = client.classify(model["name"], text)
            own = (model["cache"]["bytes"] - model["cache"]["bytes_shared"]) / 2**20
            print(f"{model['name']:9} {answer.label:8} {max(answer.probs):4.0%}  {own:.1f} MiB")
    base, saved = client.model("all-MiniLM-L6-v2")["cache"]["bytes"], client.cache()["bytes_saved"]
    print(f"{base / 2**20:.0f} MiB for the base, {saved / 2**20:.0f} MiB saved")
