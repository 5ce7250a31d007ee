"""Loads a folder as an encoder does, for tests that give it token ids."""

import numpy as np

import packwell as pw
from packwell.formats.huggingface.folder import LocalFolder
from packwell.formats.huggingface.items import joined
from packwell.models.folders import folder_checkpoint


def load(path, adapter=None, **options):
    checkpoint, task = folder_checkpoint(LocalFolder(path), adapter and LocalFolder(adapter))
    return pw.Model(checkpoint, **options), task


def text_inputs(task, ids, types=None, prompt_tokens=0):
    """The inputs of a text graph for these sequences."""
    types = [np.array(each) for each in types] if types else [None] * len(ids)
    pairs = zip(ids, types, strict=True)
    items = [task.text_item(np.array(own), kinds, prompt_tokens) for own, kinds in pairs]
    return {name: joined(items, name) for name in (*items[0].inputs, "offsets", "positions")}
