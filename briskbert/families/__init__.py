"""The families of encoders that briskbert runs, by the `model_type` of their config.json."""

from briskbert.families.bert import BERT
from briskbert.families.distilbert import DISTILBERT
from briskbert.families.electra import ELECTRA
from briskbert.families.modernbert import MODERNBERT
from briskbert.families.roberta import CAMEMBERT, ROBERTA, XLM_ROBERTA

FAMILIES = {
    family.model_type: family for family in (BERT, ROBERTA, XLM_ROBERTA, CAMEMBERT, DISTILBERT, ELECTRA, MODERNBERT)
}
