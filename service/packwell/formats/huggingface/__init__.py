"""Builds graphs from Hugging Face folders: a `config.json` and safetensors, of a known family."""
