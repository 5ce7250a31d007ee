"""The families, by the `model_type` of their `config.json`."""

from packwell.formats.huggingface.families.base import ImageFamily, TextFamily
from packwell.formats.huggingface.families.bert import Bert, Roberta

FAMILIES: dict[str, type[TextFamily] | type[ImageFamily]] = {
    "bert": Bert,
    "camembert": Roberta,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}
