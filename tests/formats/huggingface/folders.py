"""Loads a folder as an encoder does, for tests that give it token ids."""

import packwell as pw
from packwell.formats.huggingface.folder import LocalFolder
from packwell.models.folders import folder_checkpoint


def load(path, adapter=None, **options):
    checkpoint, task = folder_checkpoint(LocalFolder(path), adapter and LocalFolder(adapter))
    return pw.Model(checkpoint, **options), task
