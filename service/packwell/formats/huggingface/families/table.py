"""The families, by the `model_type` of their `config.json`."""

from packwell.formats.huggingface.families.base import ImageFamily, TextFamily
from packwell.formats.huggingface.families.bert import Bert, Roberta
from packwell.formats.huggingface.families.dinov2 import Dinov2
from packwell.formats.huggingface.families.resnet import Resnet
from packwell.formats.huggingface.families.vit import Vit

FAMILIES: dict[str, type[TextFamily] | type[ImageFamily]] = {
    "bert": Bert,
    "camembert": Roberta,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "dinov2": Dinov2,
    "resnet": Resnet,
    "vit": Vit,
}
