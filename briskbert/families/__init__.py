"""The families of encoders that briskbert runs, by the `model_type` of their config.json."""

from briskbert.families.bert import BERT

FAMILIES = {family.model_type: family for family in (BERT,)}
