"""Our tensors as transformers names them, and back. Other PyTorch and TensorFlow formats take its names first."""

import re

import numpy as np

from briskbert.base.errors import InputError
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.checkpoint.heads import WORD_HEAD_MODULES, stated_class
from briskbert.data.examples import Arrays
from briskbert.spec.family import Family
from briskbert.spec.heads import SPAN, TAGGER
from briskbert.spec.tensors import TABLES, WORD_TABLE

# Not weights: index buffers, and the slope that we write to express LRelu as transformers' PReLU.
_NOT_WEIGHTS = re.compile(r"embeddings\.(position|token_type)_ids$|_act_fn\.weight$")


def to_transformers(family: Family, weights: Arrays) -> Arrays:
    tensors: Arrays = {}
    for name, tensor in weights.items():
        if names := family.their_names(name):
            tensors.update(zip(names, np.split(tensor, len(names)), strict=True))
    return tensors


def _usual_name(family: Family, name: str) -> str:
    name = re.sub(r"^((module|model|_orig_mod)\.)+", "", name).removeprefix(family.older_prefix)
    name = re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name))
    is_of_bare_encoder = name.startswith((*_encoder_parts(family), "pooler.")) and not name.startswith(
        tuple(family.in_heads.values())
    )
    return family.encoder_prefix + name if is_of_bare_encoder else name


def _encoder_parts(family: Family) -> tuple[str, ...]:
    return "embeddings", family.layers.partition(".")[0] + ".", *family.beside_layers.values()


def _untie(rest: Arrays, family: Family) -> list[str]:
    """Drops the decoder's copies of tied tensors. Gives the names of a head whose decoder is not the word table."""
    (table,), (bias,) = family.their_names(WORD_TABLE), family.their_names("mlm.bias")
    decoder, decoder_bias = f"{family.decoder}.weight", f"{family.decoder}.bias"
    if decoder_bias in rest:
        rest[bias] = rest.pop(decoder_bias)
    if decoder in rest and (table not in rest or np.array_equal(rest[table], rest[decoder])):
        rest[table] = rest.pop(decoder)
    modules = [theirs for ours, theirs in family.in_heads.items() if ours.startswith(WORD_HEAD_MODULES)]
    return [name for name in rest if name.startswith((*modules, decoder))] if decoder in rest else []


def _possible_names(family: Family, tensors: Arrays, their_class: str | None) -> list[str]:
    """Ours, for as many layers as these tensors have.

    transformers calls the last layer of several heads `classifier`. The one that the class implies comes first.
    """
    numbered = re.compile(re.escape(family.encoder_prefix + family.layers) + r"(\d+)\.")
    layers = sorted({int(match[1]) for name in tensors if (match := numbered.match(name))})
    implied = {TAGGER.class_suffix: "tagger", SPAN.class_suffix: "span"}.get(their_class or "")
    heads = sorted(family.in_heads, key=lambda module: (module != implied, module != "classifier"))
    modules = [module for module in (*family.beside_layers, *heads) if module not in TABLES]
    modules += [f"layers.{layer}.{part}" for layer in layers for part in family.in_layer]
    return [*TABLES, *(f"{module}.{kind}" for module in modules for kind in ("weight", "bias"))]


def from_transformers(tensors: Arrays, checkpoint: Checkpoint) -> Arrays:
    family = checkpoint.family
    written = {_usual_name(family, name): name for name in tensors}
    rest = {name: tensors[original] for name, original in written.items() if not _NOT_WEIGHTS.search(name)}
    for name in _untie(rest, family):  # the rest of that head would be wrong beside our tied decoder
        checkpoint.left.append(written.get(name, name))
        del rest[name]
    weights = {}
    for name in _possible_names(family, rest, stated_class(checkpoint.stated)):
        theirs = family.their_names(name)
        parts = [rest.pop(part) for part in theirs if part in rest]
        if parts and (len(parts) < len(theirs) or len({part.shape for part in parts}) > 1 or not parts[0].ndim):
            raise InputError(
                f"{checkpoint.source}: one of {', '.join(theirs)} is missing or misshapen. Get a whole copy."
            )
        if parts:
            weights[name] = np.concatenate(parts) if len(parts) > 1 else parts[0]
    in_encoder = tuple(family.encoder_prefix + part for part in _encoder_parts(family))
    unread = tuple(family.encoder_prefix + part for part in family.unread)
    foreign = [written[name] for name in rest if name.startswith(in_encoder) and not name.startswith(unread)]
    if foreign and WORD_TABLE in weights:
        raise InputError(
            f"{checkpoint.source}: its encoder has {foreign[0]}, which {family.title} does not, so it is another "
            "architecture. To load it without such tensors all the same, name them in --remove-prefix."
        )
    checkpoint.left += [written[name] for name in rest]
    whole_head = {"no_cls_layer": False, "projection_bias": True} if "mlm.transform.weight" in weights else {}
    checkpoint.settings = {"attention_bias": True} | whole_head | checkpoint.settings
    return weights
