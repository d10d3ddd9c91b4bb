"""The optimizers, by the name that --optimizer takes."""

from briskbert.optim.rules.adam import ADAM, ADAMW, LAMB
from briskbert.optim.rules.rule import Rule
from briskbert.optim.rules.sgd import SGD

RULES: dict[str, Rule] = {"ADAMW": ADAMW, "ADAM": ADAM, "LAMB": LAMB, "SGD": SGD}
