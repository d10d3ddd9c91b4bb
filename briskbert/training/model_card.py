"""model/README.md: a model's data, recipe and scores, as the Hugging Face hub shows them. It names no local folder."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from briskbert.base.errors import some_of
from briskbert.base.files import to_json, user_path
from briskbert.base.hub import cached_snapshot
from briskbert.base.printing import printable
from briskbert.base.version import __version__
from briskbert.config.catalog import OPTIONS
from briskbert.config.declare import Scope
from briskbert.config.defaults import default_values
from briskbert.data.plan import Plan
from briskbert.report.console import interval_text
from briskbert.spec.heads import EMBEDDER, RERANKING, SPAN, TAGGER
from briskbert.tasks.task import Results
from briskbert.training.recipe import has_pooling_layer
from briskbert.training.resume import START, Fingerprint
from briskbert.training.setup import Job

_ALWAYS = ("sequence_length", "optimizer", "learning_rate", "lr_schedule", "lr_warmup", "weight_decay", "seed")
_IF_CHANGED = (
    *("dropout_prob", "no_dropout", "quantization_aware", "freeze", "head_lr_scale", "layerwise_lr_decay"),
    *(
        "class_weights",
        "long_texts",
        "teacher_weight",
        "teacher_temperature",
        "pooling",
        "head_start",
        "target_accuracy",
    ),
    *("mine_negatives", "mining_ceiling", "matryoshka_dimensions", "query_prompt", "document_prompt", "dimensions"),
)


def _code(text: object) -> str:
    """A user's text as a code span, in which Markdown and HTML mean nothing."""
    plain = " ".join(printable(str(text)).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", plain)), default=0))
    return f"{fence}{plain}{fence}" if len(fence) == 1 else f"{fence} {plain} {fence}"


def _files(files: Sequence[Path], otherwise: str) -> str:
    return some_of([_code(file.name) for file in files], 10) or otherwise


def _is_from_hub(name: str) -> bool:
    """A path such as RUN/best has the form of a hub name, and is no file. But only a model of the hub is cached."""
    return not user_path(name).exists() and cached_snapshot(name) is not None


def _model_name(name: str) -> str:
    if _is_from_hub(name):
        return _code(name)
    last = Path(name).name.strip(".~")
    return f"a model called {_code(last)}" if last else "a local model"


def _origin(job: Job, recipe: Fingerprint) -> tuple[str, str | None]:
    """What the run started from, in words and by its hub name. The recipe has that of a run which was resumed."""
    name = job.options.start_name
    if START in recipe:
        if recipe[START] is None:
            return "random weights", None
        name = recipe[START]["name"] or job.options.distillation.teacher
    if name is None:  # release 0.1.0 kept no record
        return "its own earlier checkpoint", None
    return _model_name(name), name if _is_from_hub(name) else None


def _usage(job: Job) -> list[str]:
    """No text of the user's goes into the code."""
    head, tuning = job.spec.head, job.options.fine_tuning
    if job.tokenizer is None:
        return ["The model has no vocabulary, so it takes token ids: `briskbert.load(FOLDER).logits(ids)`.\n"]
    is_pair = head == SPAN or job.task.processor.texts_per_request == 2
    text = '("A first text.", "A second text.")' if is_pair else '"Your text."'
    ours = f"model.{'embed' if head == EMBEDDER else 'predict'}([{text}])"
    if job.spec.predicts_words:
        ours = 'model.predict([f"Your {model.tokenizer.mask_token}."])'
    theirs = ["from transformers import pipeline", f'model = pipeline("{head.pipeline_tag}", "FOLDER")']
    if head == EMBEDDER:
        theirs = ["from sentence_transformers import SentenceTransformer", 'model = SentenceTransformer("FOLDER")']
    elif job.options.run.task == RERANKING:
        ours = 'model.rank("A query.", ["A passage.", "Another."])'
        theirs = ["from sentence_transformers import CrossEncoder", 'model = CrossEncoder("FOLDER")']
    elif head == TAGGER:
        strategy = "simple" if job.task.stored_options().get("tag_level") == "tokens" else "first"
        theirs[1] = f'model = pipeline("token-classification", "FOLDER", aggregation_strategy="{strategy}")'
    elif head == SPAN:
        reader = "AutoModelForQuestionAnswering"
        theirs = [f"from transformers import {reader}", f'model = {reader}.from_pretrained("FOLDER")']
    lines = ["```python", "import briskbert", 'model = briskbert.load("FOLDER")', ours, "", *theirs, "```\n"]
    if has_pooling_layer(job.options, job.spec):
        lines.append("The last layer is not trained. It puts the mean of all tokens where the head reads.\n")
    long_texts = tuning.long_texts or ("cut" if is_pair else "windows")
    if long_texts in ("both", "windows") and Scope.TABLE in job.scopes:
        lines.append(f"briskbert reads long texts with `--long-texts {long_texts}`, which transformers lacks.\n")
    return lines


def model_card(job: Job, plan: Plan, step: int, results: Results | None, recorded: Fingerprint) -> str:
    """`step` is the one whose weights the model has."""
    options, spec = job.options, job.spec
    family, head = spec.family, spec.head
    reranks = options.run.task == RERANKING
    facts = {
        "library_name": "sentence-transformers" if head == EMBEDDER or reranks else "transformers",
        "pipeline_tag": "text-ranking" if reranks else head.pipeline_tag,
        "tags": [family.model_type, "briskbert"],
    }
    origin, base_model = _origin(job, recorded)
    if base_model:
        facts["base_model"] = base_model
    defaults = default_values("current", options.run.task)
    keys = [key for key, option in OPTIONS.items() if option.section in ("optim", "pretraining") or key in _IF_CHANGED]
    recipe = {key: options[key] for key in (*_ALWAYS, *(key for key in keys if options[key] != defaults[key]))}
    files = job.training_files + (job.distillation.unlabelled_files if job.distillation else [])
    lines = [
        f"---\n{yaml.safe_dump(facts, sort_keys=False)}---\n",
        f"# {family.title} for {'reranking' if reranks else head.purpose}\n",
        f"{spec.num_layers} layers of width {spec.hidden_size}, with {spec.attention_heads} heads and "
        f"{spec.vocab_length:,} embedding rows. Trained from {origin} with briskbert {__version__}.\n",
        "## Use\n",
        *_usage(job),
        "## Data\n",
        f"- Training: {plan.examples:,} examples from {_files(files, 'a random generator')}",
    ]
    if job.distillation:
        lines.append(f"- Teacher: {_model_name(job.distillation.teacher.name)}")
    if results and results.scores["examples"]:
        source = _files(job.evaluation_files, f"the same files, {'held out' if job.evaluation else 'cross-validated'}")
        lines.append(f"- Validation: {results.scores['examples']:,} examples from {source}")
    if len(spec.labels) > 1:
        lines.append(f"- Labels: {some_of(list(map(_code, spec.labels)), 50)}")
    if results and (positive := results.scores.get("positive_label")):
        lines.append(f"- The F1 and the AUC are those of {_code(positive)}")
    lines += [
        "\n## Recipe\n",
        f"{plan.updates_before(step):,} updates of {min(plan.update_size, plan.examples):,} examples, "
        f"out of {plan.updates_before(plan.steps):,} planned.\n",
        *(f"- {key}: {_code(to_json(value)[:300])}" for key, value in recipe.items()),
        "\n## Scores\n",
    ]
    scores = results.scores if results else {}
    numbers = {name: value for name, value in scores.items() if isinstance(value, float)}
    rows = [f"| {name} | {value:.4f}{interval_text(scores, name)} |" for name, value in numbers.items()]
    lines += ["| On the validation data | |", "|---|---|", *rows] if rows else ["The model was not scored."]
    if classes := list(scores.get("per_class", {}).items())[:100]:
        lines += ["", *(f"- {_code(name)}: F1 {row['f1']:.3f} on {row['support']:,}" for name, row in classes)]
    return "\n".join(lines) + "\n"
