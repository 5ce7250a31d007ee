"""The families, by the `model_type` of their `config.json`."""

from packwell.formats.huggingface.families.base import ImageFamily, TextFamily
from packwell.formats.huggingface.families.images.dinov2 import Dinov2
from packwell.formats.huggingface.families.images.resnet import Resnet
from packwell.formats.huggingface.families.images.vit import Vit
from packwell.formats.huggingface.families.text.bert import Bert, Roberta
from packwell.formats.huggingface.families.text.deberta import Deberta
from packwell.formats.huggingface.families.text.distilbert import DistilBert
from packwell.formats.huggingface.families.text.modernbert import ModernBert
from packwell.formats.huggingface.families.text.mpnet import MPNet
from packwell.formats.huggingface.families.text.qwen3 import Qwen3

FAMILIES: dict[str, type[TextFamily] | type[ImageFamily]] = {
    "bert": Bert,
    "camembert": Roberta,
    "deberta-v2": Deberta,
    "dinov2": Dinov2,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
    "mpnet": MPNet,
    "qwen3": Qwen3,
    "resnet": Resnet,
    "roberta": Roberta,
    "vit": Vit,
    "xlm-roberta": Roberta,
}
