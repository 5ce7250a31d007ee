"""Counts how often a file is imported, which fine-tunes and restarts must avoid."""

from packwell.formats.onnx.importer import Importer


def counted_imports(monkeypatch):
    """Returns a list that gains an item with each import."""
    found, original = [], Importer.__init__
    monkeypatch.setattr(Importer, "__init__", lambda *given: found.append(1) or original(*given))
    return found
