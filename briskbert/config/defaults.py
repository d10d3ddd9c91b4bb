"""Defaults that differ from the declared ones: those of the 2020 application, and those of fine-tuning."""

from briskbert.config.catalog import OPTIONS, Values

DEFAULTS_2020: Values = {
    "epochs": 35,
    "batch_size": 1,
    "batches_per_step": 250,
    "num_layers": 2,
    "vocab_length": 30400,
    "layer_norm_eps": 1e-3,
    "attention_bias": False,
    "projection_bias": False,
    "mask_tokens": 20,
    "shuffle": False,
    "no_drop_remainder": False,
    "squad_results_dir": "squad_results",
    "optimizer": "SGD",
    "learning_rate": 8e-4,
    "lr_schedule": "constant",
    "lr_warmup": 0.0,
    "weight_decay": 0.0,
    "loss_reduction": "sum",
    "max_grad_norm": 0.0,
    "loss_scaling": 4.0,
    "velocity_scaling": 1.0,
    "keep_checkpoints": 0,
    "dtype": "FLOAT16",
    "projection_serialization_steps": 5,
    "max_matmul_memory": 40000,
    "stochastic_rounding": False,
    "calibrate": False,
}

_LOW_LATENCY: Values = {"batch_size": 1, "batches_per_step": 100, "steps_per_log": 1}
_FINE_TUNING: Values = {"learning_rate": 5e-5, "keep_best": True, "steps_per_log": 10}
_BY_TASK: dict[str, Values] = {"PRETRAINING": {}, "SQUAD": _FINE_TUNING | {"sequence_length": 384, "epochs": 2}}
_WITHOUT_LONG_TEXTS = ("PRETRAINING", "SQUAD", "TAGGING", "NER", "EMBEDDING", "RERANKING")  # in 2020 and 0.1.0
_EARLIER_TAGGING: Values = {"word_spacing": "spaces", "tag_level": "words", "span_offsets": "characters"}
_EARLIER = {"TAGGING": _EARLIER_TAGGING, "NER": _EARLIER_TAGGING, "MULTI_LABEL": {"empty_labels": "negative"}}
CHANGED_DEFAULTS = {"long_texts", "exact_labels"}.union(*_EARLIER.values())  # since release 0.1.0


def task_layer(values: Values, task: str) -> Values:
    """What a task changes, for a run whose preset and flags have these values."""
    if values.get("defaults") == "2020":
        return {"task": task} | ({} if task in _WITHOUT_LONG_TEXTS else {"long_texts": "cut"})
    timing = _LOW_LATENCY if values.get("low_latency_inference") else {}
    return {"task": task} | _BY_TASK.get(task, _FINE_TUNING) | timing


def default_values(defaults: str, task: str) -> Values:
    """Of every option, before a model or any data has a say."""
    declared = {key: option.default for key, option in OPTIONS.items()}
    of_task = task_layer({"defaults": defaults}, task) | {"task": declared["task"]}
    return declared | (DEFAULTS_2020 if defaults == "2020" else {}) | of_task


def migrated(config: Values) -> Values:
    """The config.json of a run of release 0.1.0, with what it left to that release's defaults stated.

    Any other preset comes back as it is. Only a run's own lists every option, and `positive_label` came later.
    """
    if not {"steps_per_save", "pipeline_lr_scaling"} <= config.keys() or "positive_label" in config:
        return config
    task = config.get("task", "PRETRAINING")
    earlier = _EARLIER.get(task, {}) | ({} if task in _WITHOUT_LONG_TEXTS else {"long_texts": "cut"})
    earlier |= {"calibrate": False}
    return config | {key: value for key, value in earlier.items() if config.get(key) is None}
