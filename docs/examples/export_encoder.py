"""Exports a Hugging Face encoder with a two-class head: `python export_encoder.py MODEL FILE`."""

import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

repository, file = sys.argv[1:]
model = AutoModelForSequenceClassification.from_pretrained(repository, num_labels=2).eval()
texts = ["One sample", "and a longer one, so that the first is padded"]
sample = dict(AutoTokenizer.from_pretrained(repository)(texts, padding=True, return_tensors="pt"))
free = torch.export.Dim.DYNAMIC
torch.onnx.export(
    model,
    kwargs=sample,
    f=file,
    dynamic_shapes={name: {0: free, 1: free} for name in sample},
    output_names=["logits"],
    external_data=False,
    verbose=False,
)
