"""Turns texts into token ids, as transformers and sentence-transformers do."""
