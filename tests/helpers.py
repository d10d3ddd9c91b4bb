import importlib
import json
import shlex
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from briskbert.backends.pytorch.session import PyTorchSession
from briskbert.backends.training import Step
from briskbert.base.native import instruction_sets
from briskbert.checkpoint import huggingface
from briskbert.checkpoint.checkpoint import LoadedModel
from briskbert.checkpoint.fitting import load_model
from briskbert.cli import main
from briskbert.config.resolve import make_options
from briskbert.data.examples import Example
from briskbert.families.bert import BERT
from briskbert.ops.select import select_int8_ops, select_ops
from briskbert.spec.heads import EMBEDDER, MASKED_LM, MULTI_LABEL, PRETRAINING, REGRESSOR, TAGGER
from briskbert.spec.model import ModelSpec
from briskbert.tasks import TASKS
from briskbert.training.settings import run_spec_from, task_of, trained_tensors

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared" / "data"
SAMPLES = ROOT / "sample_data"
SHAPE = "--num-layers 2 --hidden-size 32 --attention-heads 2"
TINY = f"{SHAPE} --new-vocab-size 600 --sequence-length 48 --batch-size 8"
KERNELS = ["reference", *instruction_sets()]
# Each task of the registry under its first name, and the heads that they train. A test over tasks takes these lists.
TASK_NAMES = [name.lower() for name, task in TASKS.items() if name == next(n for n in TASKS if TASKS[n] is task)]
FINE_TUNING_TASKS = [name for name in TASK_NAMES if name != "pretraining"]
HEADS = [MASKED_LM, *(task_of(make_options(task=name, next_sentence=True)).head for name in TASK_NAMES)]
VARIANTS = [
    {},
    {"activation_type": "GeluErf"},
    {"activation_type": "SGelu", "layer_norm_eps": 1e-3},
    {"activation_type": "LRelu", "relu_leak": 0.2, "projection_bias": False},
    {"activation_type": "Relu", "attention_bias": False},
]


@dataclass
class Outcome:
    out: str
    log: str
    folder: Path

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    @property
    def scores(self):
        return self.json("summary.json")["scores"]

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def losses(self):
        return [line["loss"] for line in self.metrics]

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def weights(self):
        return (self.folder / "model" / "model.safetensors").read_bytes()


class Cli:
    """The real command line, in this process. A run gets a folder of its own unless it names one."""

    def __init__(self, capture):
        self.capture, self.runs = capture, 0

    def __call__(self, command, status=0):
        arguments = shlex.split(command)
        self.runs += 1
        if arguments[0].startswith("-") and not {"--run-dir", "--checkpoint-dir"} & set(arguments):
            arguments += ["--run-dir", f"run{self.runs}"]
        self.capture.readouterr()
        returned = main(arguments)
        out, log = self.capture.readouterr()
        assert returned == status, log
        return Outcome(out, log, Path(arguments[arguments.index("--run-dir") + 1] if "--run-dir" in arguments else "."))

    def refuses(self, command, *words):
        """Exit status 2 with one message that has these words, before any training."""
        outcome = self(command, status=2)
        messages = [line for line in outcome.log.splitlines() if line.startswith("briskbert: error: ")]
        assert len(messages) == 1 and outcome.log.endswith(messages[0] + "\n"), outcome.log
        assert all(word in messages[0] for word in words), messages[0]
        assert "Iteration" not in outcome.log
        return messages[0]


def of_answers(scores):
    """Without those of the probabilities, which a run takes under temperatures that their rows did not choose."""
    return {name: score for name, score in scores.items() if name not in ("loss", "ece", "reliability", "coverage")}


def run_for_fixture(flags, run_dir):
    """A quiet run on the CPU for a fixture that outlives a test. Its cache and its logs go beside the run folder."""
    places = f"--run-dir {run_dir} --cache-dir {run_dir.parent}/cache --log-dir {run_dir.parent}/logs"
    assert main(f"{flags} {places} --device cpu --log-level ERROR".split()) == 0


def command_line(command):
    return [sys.executable, str(ROOT / "bert.py"), *shlex.split(command)]


def in_new_process(command, **settings):
    return subprocess.run(command_line(command), capture_output=True, text=True, check=True, **settings)


def wait_for(condition, seconds=90, pause=0.002):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def small_config(head=PRETRAINING, family=BERT, **fields):
    labels = ("value",) if head is REGRESSOR else ("a", "b", "c") * head.has_labels
    sizes = {"vocab_length": 97, "hidden_size": 36, "ff_size": 50, "num_layers": 2, "attention_heads": 3}
    return ModelSpec(
        family,
        head,
        labels,
        **family.usual | sizes | {"max_positional_length": 40, "dropout_prob": 0, "attn_dropout_prob": 0} | fields,
    )


def lively_weights(config, seed=0):
    """No zero bias and no unit gamma, which would hide a fault."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(name, tensor.shape) for name, tensor in config.tensors.items()]
    return {
        name: 0.2 * torch.randn(shape, generator=generator) + name.endswith("norm.weight") for name, shape in shapes
    }


def random_examples(config, lengths, seed=0):
    rng, examples = np.random.default_rng(seed), []
    for length in lengths:
        masked = np.sort(rng.permutation(length)[: 1 + length // 5])
        labels = {
            "mlm": rng.integers(config.vocab_length, size=len(masked)),
            "nsp": rng.integers(2, size=1),
            "start": rng.integers(length, size=1),
            "end": rng.integers(length, size=1),
            "label": rng.random(1, np.float32) if config.head == REGRESSOR else rng.integers(3, size=1),
        }
        if config.head is MULTI_LABEL:
            labels["label"] = rng.integers(2, size=3, dtype=np.int8)
        if config.head is TAGGER:
            labels["tags"] = np.where(np.arange(length) % 4 == 3, -1, rng.integers(3, size=length))
        segments = (np.arange(length) > length // 2).astype(np.int64) * (config.segment_types > 1)
        examples.append(
            Example(rng.integers(config.vocab_length, size=length), segments, labels, masked, int(rng.integers(2**62)))
        )
    return examples


def training_examples(config, lengths, seed=0):
    """An embedding model's each have a partner, without which they have no loss."""
    examples = random_examples(config, lengths, seed)
    if config.head is EMBEDDER:
        for example, other in zip(examples, random_examples(config, lengths[::-1], seed + 1), strict=True):
            example.labels = {"embedding": np.array([1, 0, 0], np.float32)}  # one positive, no negative and no score
            example.others = [Example(other.ids, other.segments)]
    return examples


def padded_inputs(examples):
    """As transformers takes them."""

    def pad(rows):
        return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)

    return {
        "input_ids": pad([example.ids for example in examples]),
        "attention_mask": pad([np.ones_like(example.ids) for example in examples]),
        "token_type_ids": pad([example.segments for example in examples]),
    }


def run_spec_for(config, weights, **values):
    options = make_options(task=config.head.task, **{"next_sentence": config.head is not MASKED_LM} | values)
    trained = trained_tensors(options, config) if options.trains else {}
    copies = {name: torch.tensor(np.asarray(tensor)) for name, tensor in weights.items()}
    return run_spec_from(
        options, config, copies, objectives=task_of(options, config.labels).objectives, trained=trained
    )


def session_for(config, weights, kernels="auto", dtype=torch.float32, **values):
    ops = select_int8_ops(kernels) if dtype == torch.int8 else select_ops(kernels, dtype)
    return PyTorchSession(run_spec_for(config, weights, **values), ops, torch.device("cpu"))


def in_transformers(folder, **settings):
    """The model that a folder names, which must load with no tensor missing or left over."""
    import transformers

    from tests import nomic_span

    name = json.loads((Path(folder) / "config.json").read_text())["architectures"][0]
    kind = getattr(nomic_span, name, None) or getattr(transformers, name)
    model, report = kind.from_pretrained(folder, output_loading_info=True, **settings)
    assert not any(report.values()), report
    return model.eval()


def twin_in_transformers(config, weights, folder="twin"):
    huggingface.write(Path(folder), LoadedModel(config, weights))
    return without_padding_rows(
        in_transformers(folder, **{"add_pooling_layer": False} if config.head is EMBEDDER else {})
    )


def without_padding_rows(model):
    """Random ids use the padding token as a word, whose gradient must count."""
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None
    return model


def gradients(config, weights, examples, kernels="auto", dtype=torch.float32, **values):
    """One update of plain SGD leaves the gradient in the velocity."""
    session = session_for(
        config, weights, kernels, dtype, optimizer="SGD", momentum=0, weight_decay=0, max_grad_norm=0, **values
    )
    (result,) = session.run(Step([examples], learning_rate=0.0, loss_scale=values.get("loss_scaling", 1)))
    return result, {
        name.removeprefix("velocity/"): tensor for name, tensor in session.optimizer_state().tensors.items()
    }


@torch.no_grad()
def transformers_logits(model, examples):
    """Under our names and in our layout."""
    inputs = padded_inputs(examples)
    output, real = model(**inputs), inputs["attention_mask"].bool()
    if "last_hidden_state" in output:  # sentence-transformers takes the mean of a plain encoder's tokens
        return {"embedding": ((output.last_hidden_state * real[..., None]).sum(1) / real.sum(1, keepdim=True)).numpy()}
    if "start_logits" in output:
        return {"start": output.start_logits[real].numpy(), "end": output.end_logits[real].numpy()}
    if "prediction_logits" in output:
        words = [logits[example.masked] for logits, example in zip(output.prediction_logits, examples, strict=True)]
        return {"mlm": torch.cat(words).numpy(), "nsp": output.seq_relationship_logits.numpy()}
    if type(model).__name__.endswith(TAGGER.class_suffix):
        return {"tags": output.logits[real].numpy()}
    if output.logits.dim() == 3:
        words = [logits[example.masked] for logits, example in zip(output.logits, examples, strict=True)]
        return {"mlm": torch.cat(words).numpy()}
    return {"label": output.logits.numpy()}


def assert_same_logits(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=tolerance, rtol=0, err_msg=name)


def as_stored(checkpoint, **changes):
    """The model as its own files describe it, whatever any options would say."""
    fields = checkpoint.assumed | checkpoint.settings | {"family": checkpoint.family, "head": checkpoint.head}
    return load_model(checkpoint, ModelSpec(**fields | changes), checkpoint.tokenizer)
