"""The families of encoders that briskbert runs, by the `model_type` of their config.json."""

from briskbert.families.bert import BERT
from briskbert.families.deberta import DEBERTA_V2
from briskbert.families.distilbert import DISTILBERT
from briskbert.families.electra import ELECTRA
from briskbert.families.modernbert import MODERNBERT
from briskbert.families.mpnet import MPNET
from briskbert.families.nomic_bert import NOMIC_BERT
from briskbert.families.roberta import CAMEMBERT, ROBERTA, XLM_ROBERTA

_ALL = BERT, ROBERTA, XLM_ROBERTA, CAMEMBERT, DISTILBERT, ELECTRA, MODERNBERT, MPNET, DEBERTA_V2, NOMIC_BERT
FAMILIES = {family.model_type: family for family in _ALL}
