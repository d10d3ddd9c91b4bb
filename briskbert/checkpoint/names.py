"""Our tensor names and transformers'. The other PyTorch and TensorFlow formats are renamed to transformers' first."""

import re

import torch

from briskbert.base.errors import InputError
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.model.weights import WORD_TABLE, Weights

_MODULES = {
    "embeddings.word": "bert.embeddings.word_embeddings.weight",
    "embeddings.position": "bert.embeddings.position_embeddings.weight",
    "embeddings.segment": "bert.embeddings.token_type_embeddings.weight",
    "embeddings.norm": "bert.embeddings.LayerNorm",
    "pooler": "bert.pooler.dense",
    "mlm.transform": "cls.predictions.transform.dense",
    "mlm.norm": "cls.predictions.transform.LayerNorm",
    "mlm": "cls.predictions",
    "nsp": "cls.seq_relationship",
    "span": "qa_outputs",
    "classifier": "classifier",
}
_IN_LAYER = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention_out": ("attention.output.dense",),
    "attention_norm": ("attention.output.LayerNorm",),
    "ff_in": ("intermediate.dense",),
    "ff_out": ("output.dense",),
    "ff_norm": ("output.LayerNorm",),
}
_DECODER = "cls.predictions.decoder"
# Not weights: index buffers, and the slope that we write to express LRelu as transformers' PReLU.
_NOT_WEIGHTS = re.compile(r"embeddings\.(position|token_type)_ids$|_act_fn\.weight$")


def their_names(name: str) -> tuple[str, ...]:
    """transformers' name of one of our tensors: three for qkv, which stacks them; none if it has no such tensor."""
    if name in _MODULES:
        return (_MODULES[name],)
    module, _, kind = name.rpartition(".")
    if kind not in ("weight", "bias"):
        return ()
    if match := re.fullmatch(r"layers\.(\d+)\.(\w+)", module):
        return tuple(f"bert.encoder.layer.{match[1]}.{part}.{kind}" for part in _IN_LAYER[match[2]])
    return (f"{_MODULES[module]}.{kind}",)


def to_transformers(weights: Weights) -> Weights:
    tensors: Weights = {}
    for name, tensor in weights.items():
        if names := their_names(name):
            tensors.update(zip(names, tensor.chunk(len(names)), strict=True))
    return tensors


def _usual_name(name: str) -> str:
    name = re.sub(r"^((module|model|_orig_mod)\.)+", "", name)
    name = re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name))
    return f"bert.{name}" if name.startswith(("embeddings.", "encoder.", "pooler.")) else name


def from_transformers(tensors: Weights, checkpoint: Checkpoint) -> Weights:
    written = {_usual_name(name): name for name in tensors}
    rest = {name: tensors[original] for name, original in written.items() if not _NOT_WEIGHTS.search(name)}
    for tied, copy in (_MODULES[WORD_TABLE], f"{_DECODER}.weight"), ("cls.predictions.bias", f"{_DECODER}.bias"):
        if copy in rest and (tied not in rest or torch.equal(rest[tied], rest[copy]) or tied.endswith("bias")):
            rest[tied] = rest.pop(copy)
    if f"{_DECODER}.weight" in rest:  # untied: the rest of that head would be wrong beside our tied decoder
        checkpoint.left += [written[name] for name in rest if name.startswith("cls.predictions.")]
        rest = {name: tensor for name, tensor in rest.items() if not name.startswith("cls.predictions.")}

    layers = sorted({int(match[1]) for name in rest if (match := re.match(r"bert\.encoder\.layer\.(\d+)\.", name))})
    modules = [*_MODULES, *(f"layers.{layer}.{part}" for layer in layers for part in _IN_LAYER)]
    weights = {}
    for module in modules:
        for name in (
            [module] if _MODULES.get(module, "").endswith(".weight") else [f"{module}.weight", f"{module}.bias"]
        ):
            theirs = their_names(name)
            parts = [rest.pop(part) for part in theirs if part in rest]
            if parts and (len(parts) < len(theirs) or len({part.shape for part in parts}) > 1):
                raise InputError(
                    f"{checkpoint.source}: one of {', '.join(theirs)} is missing or misshapen. Get a whole copy."
                )
            if parts:
                weights[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
    foreign = [written[name] for name in rest if name.startswith(("bert.embeddings.", "bert.encoder."))]
    if foreign and WORD_TABLE in weights:
        raise InputError(
            f"{checkpoint.source}: its encoder has {foreign[0]}, which BERT does not, so it is another architecture. "
            "To load it without such tensors all the same, name them in --remove-prefix."
        )
    checkpoint.left += [written[name] for name in rest]
    whole_head = {"no_cls_layer": False, "projection_bias": True} if "mlm.transform.weight" in weights else {}
    checkpoint.settings = {"attention_bias": True} | whole_head | checkpoint.settings
    return weights
