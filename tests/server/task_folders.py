"""Writes a small folder of each kind that takes texts or pictures."""

from tests.formats.huggingface.small_bert import bert_folder
from tests.tasks.folders import picture_folder, text_folder


def write_task_folders(root):
    bert_folder(root / "encoder")
    bert_folder(root / "classifier", "SequenceClassification", ["ham", "spam"])
    bert_folder(root / "tagger", "TokenClassification", ["O", "B-X", "I-X"])
    text_folder(root / "export")
    picture_folder(root / "pictures")
    return root
