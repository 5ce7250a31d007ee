"""Trains three toy LoRA adapters with PEFT: `python train_adapters.py MODEL FOLDER`."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

# Each tenant's classifier learns to tell its own messages from the others'.
MESSAGES = {
    "billing": ["I was charged twice", "Please send the invoice", "I want my money back"],
    "shipping": ["My parcel has not arrived", "When is the delivery?", "It went to the wrong door"],
    "login": ["I forgot my password", "My account is locked", "I cannot sign in"],
}

repository, folder = sys.argv[1:]
texts = [text for own in MESSAGES.values() for text in own]
batch = AutoTokenizer.from_pretrained(repository)(texts, padding=True, return_tensors="pt")
torch.manual_seed(0)
for tenant, own in MESSAGES.items():
    base = AutoModelForSequenceClassification.from_pretrained(repository, num_labels=2)
    config = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    labels = torch.tensor([int(text in own) for text in texts])
    for _ in range(40):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(f"{folder}/{tenant}")
