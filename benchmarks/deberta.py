"""DeBERTa-v3-small: fine-tuning against transformers, and latency against ONNX Runtime.

The model is the one that was tuned for NLI, with a new head. The peers are those of fine_tuning.py, tasks.py and
latency.py. BENCH_DATA names a folder with squad/ and glue/.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import fine_tuning, latency, tasks
from benchmarks.common import DEBERTA, RANDOM_HEAD, ROOT, briskbert, isolated, print_table
from benchmarks.latency_engines import feed_of, write_onnx_runtime_models
from briskbert.base.files import atomic

CASES = {
    "SQuAD": (DEBERTA, "SQUAD", "squad/train-v1.1.json", 12, 36),
    "MRPC": (DEBERTA, "MRPC", "glue/MRPC/train.tsv", 32, 128),
}
SCORED_ROWS = 3200
MODELS = ROOT / "build" / "latency-deberta"


def hugging_face(train: Path, dev: Path) -> tuple[float, float]:
    """The accuracy, and the seconds of training."""
    import transformers

    kind = "AutoModelForSequenceClassification"
    model, tokenizer = tasks.open_model(kind, DEBERTA, num_labels=2, ignore_mismatched_sizes=True)
    collate = transformers.DataCollatorWithPadding(tokenizer)
    rows, scored = (
        [dict(tokenizer(text), label=int(label)) for text, label in tasks.rows_of(path)[1 : 1 + SCORED_ROWS]]
        for path in (train, dev)
    )
    seconds = tasks.train_peer(model, rows, lambda batch: model(**collate(batch)).loss, tasks.RECIPES["classification"])
    with torch.no_grad():
        batches = (collate(scored[start : start + tasks.BATCH]) for start in range(0, len(scored), tasks.BATCH))
        right = sum(int((model(**batch).logits.argmax(1) == batch["labels"]).sum()) for batch in batches)
    return right / len(scored), seconds


def scores(data: Path) -> Iterator[list[str]]:
    train, dev = (data / "glue/SST-2" / name for name in ("train.tsv", "dev.tsv"))
    accuracy, peer = isolated(hugging_face, train, dev)
    yield ["transformers", f"{100 * accuracy:.1f}", f"{peer:.0f}", ""]
    epochs, rate = tasks.RECIPES["classification"]
    flags = "--task", "SST-2", "--init-from", DEBERTA, "--input-files", train, "--validation-files", dev, *RANDOM_HEAD
    recipe = "--max-examples", SCORED_ROWS, "--epochs", epochs, "--learning-rate", rate, "--batch-size", tasks.BATCH
    for dtype in "auto", "int8":
        summary = briskbert(*flags, *recipe, "--dtype", dtype)
        accuracy, seconds = summary["scores"]["accuracy"], summary["train_seconds"]
        yield [f"briskbert, {summary['dtype']}", f"{100 * accuracy:.1f}", f"{seconds:.0f}", f"{peer / seconds:.2f}x"]


def write_models(folder: Path) -> None:
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(DEBERTA).eval()
    model.save_pretrained(folder)
    feed = feed_of(2, 200)
    del feed["token_type_ids"]
    write_onnx_runtime_models(model, feed, folder)


def requests() -> None:
    if not MODELS.exists():
        with atomic(MODELS) as scratch:
            isolated(write_models, scratch)
    latency.compare("DeBERTa-v3-small", MODELS, [(1, 32), (1, 128), (1, 384)], ["ONNX Runtime", "briskbert"])


def main() -> None:
    requests()
    if "BENCH_DATA" not in os.environ:
        print(f"\nFine-tuning is left out. {__doc__.strip().rpartition('. ')[2]}")
        return
    data = Path(os.environ["BENCH_DATA"]).resolve()
    print_table("DeBERTa-v3-small on SST-2", ("", "Accuracy", "Seconds", "Ratio"), scores(data))
    fine_tuning.compare("Fine-tuning DeBERTa-v3-small, real tokens/s", data, CASES)
