"""Real tokens per second of fine-tuning, against a plain transformers loop over the same examples, in 3 turns.

The loop has fused AdamW and clipping, pads each batch to its longest row, and autocasts where the CPU has BF16.
BENCH_DATA names a folder with squad/train-v1.1.json, glue/MRPC/train.tsv and glue/SST-2/train.tsv.
"""

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.common import BASE, briskbert, isolated, print_table, ratio_with_range
from briskbert.training.settings import training_plan

TINY = "google/bert_uncased_L-2_H-128_A-2"
TURNS = 3
Cases = dict[str, tuple[str, str, str, int, int]]
CASES = {  # the model, task and file; the batch size, and how many examples
    "BERT-base, SQuAD": (BASE, "SQUAD", "squad/train-v1.1.json", 12, 60),
    "BERT-base, MRPC": (BASE, "MRPC", "glue/MRPC/train.tsv", 32, 192),
    "DistilBERT, SST-2": ("distilbert/distilbert-base-uncased", "SST-2", "glue/SST-2/train.tsv", 32, 800),
    "DistilRoBERTa, SST-2": ("distilbert/distilroberta-base", "SST-2", "glue/SST-2/train.tsv", 32, 800),
    "2 layers of 128, SQuAD": (TINY, "SQUAD", "squad/train-v1.1.json", 32, 1280),
    "2 layers of 128, SST-2": (TINY, "SST-2", "glue/SST-2/train.tsv", 32, 16000),
}


def hugging_face(values: dict[str, Any]) -> float:
    import torch
    import transformers
    from torch.nn.utils.rnn import pad_sequence

    from briskbert.config.resolve import make_options
    from briskbert.serve.load import starting_checkpoint
    from briskbert.training.setup import set_up

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = make_options(**values)
    dataset = set_up(options, starting_checkpoint(options)).training
    assert dataset is not None
    kind = "AutoModelForQuestionAnswering" if values["task"] == "SQUAD" else "AutoModelForSequenceClassification"
    model = getattr(transformers, kind).from_pretrained(values["init_from"], num_labels=2, ignore_mismatched_sizes=True)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, lr=5e-5)
    names = {"start": "start_positions", "end": "end_positions", "label": "labels"}
    plan, tokens, started = training_plan(options, len(dataset)), 0, time.perf_counter()
    for step in range(plan.steps):
        (examples,) = plan.updates(dataset, step)
        ids = [torch.from_numpy(example.ids) for example in examples]
        rows = {"input_ids": ids, "attention_mask": list(map(torch.ones_like, ids))}
        rows["token_type_ids"] = [torch.from_numpy(example.segments) for example in examples]
        inputs = {name: pad_sequence(column, batch_first=True) for name, column in rows.items()}
        inputs |= {names[name]: torch.tensor([e.labels[name][0] for e in examples]) for name in examples[0].labels}
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            loss = model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1)
        optimizer.step()
        model.zero_grad()
        tokens += sum(map(len, examples))
    return tokens / (time.perf_counter() - started)


def _ours(values: dict[str, Any], dtype: str) -> float:
    summary = briskbert(*(f"--{key.replace('_', '-')}={value}" for key, value in values.items()), "--dtype", dtype)
    return float(summary["tokens"] / summary["train_seconds"])


def _rows(data: Path, cases: Cases) -> Iterator[list[str]]:
    for name, (model, task, file, batch, examples) in cases.items():
        values = {"init_from": model, "task": task, "input_files": str(data / file), "batch_size": batch}
        values |= {"max_examples": examples, "epochs": 1, "head_start": "random", "calibrate": False}
        turns = [(isolated(hugging_face, values), _ours(values, "auto"), _ours(values, "int8")) for _ in range(TURNS)]
        peer, *ours = zip(*turns, strict=True)
        row = [name, f"{batch}", f"{examples:,}", f"{statistics.median(peer):,.0f}"]
        for rates in ours:
            row += [f"{statistics.median(rates):,.0f}", ratio_with_range(rates, peer)]
        yield row


def compare(title: str, data: Path, cases: Cases) -> None:
    header = "", "Batch", "Examples", "transformers", "briskbert", "Ratio", "In int8", "Ratio"
    print_table(title, header, _rows(data, cases))


def main() -> None:
    if "BENCH_DATA" not in os.environ:
        print(f"\nFine-tuning is left out. {__doc__.strip().splitlines()[-1]}")
        return
    compare("Fine-tuning, real tokens/s", Path(os.environ["BENCH_DATA"]).resolve(), CASES)
