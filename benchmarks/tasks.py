"""Tagging, several labels and embeddings with a MiniLM: the score and the seconds of training, against the peers.

Both sides get the same rows, epochs, batch size, rate, warm-up, decay and clipping. briskbert uses its default type,
and a peer whichever of fp32 and bf16 is quicker for it in an untimed trial.
The peers are plain loops over transformers' and sentence-transformers' models and losses, with fused AdamW and batches
padded to their longest row. Their multi-label head gets our starting bias and our search for a threshold.
BENCH_DATA names a folder with ner/wnut17/, multilabel/goemotions/ and pairs/.
"""

import csv
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.common import MINILM, RANDOM_HEAD, briskbert, isolated, print_table

BATCH, EMOTION_ROWS = 32, 12_000
# The epochs, and the rate.
RECIPES = {"tagging": (3, 3e-4), "multi_label": (1, 3e-4), "embedding": (1, 2e-5), "classification": (1, 5e-5)}


def _trial(rows: Sequence[Any], loss_of: Callable[[list[Any]], Any], autocasts: bool, batches: int) -> float:
    """The seconds of so many batches, after as many others."""
    marks = []
    for start in range(0, 2 * batches * BATCH, BATCH):
        with torch.autocast("cpu", enabled=autocasts):
            loss = loss_of(list(rows[start : start + BATCH]))
        loss.backward()
        marks.append(time.perf_counter())
    return marks[-1] - marks[batches - 1]


def train_peer(
    model: Any, rows: Sequence[Any], loss_of: Callable[[list[Any]], Any], recipe: tuple[int, float], trial: int = 10
) -> float:
    """Gives the seconds. Where the CPU has bf16, `trial` batches first show whether that is quicker."""
    import transformers

    model.train()
    autocasts = torch.cpu._is_avx512_bf16_supported() and _trial(rows, loss_of, True, trial) < _trial(
        rows, loss_of, False, trial
    )
    model.zero_grad()
    (epochs, rate), started = recipe, time.perf_counter()
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate, eps=1e-6, fused=True)
    loader: Any = torch.utils.data.DataLoader(rows, BATCH, shuffle=True, collate_fn=list)  # type: ignore[arg-type]
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, epochs * len(loader) // 10, epochs * len(loader))
    for batch in (batch for _ in range(epochs) for batch in loader):
        with torch.autocast("cpu", enabled=autocasts):
            loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()
    return time.perf_counter() - started


def open_model(kind: str, name: str = MINILM, **settings: Any) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    return getattr(transformers, kind).from_pretrained(name, **settings), transformers.AutoTokenizer.from_pretrained(
        name
    )


def rows_of(path: Path) -> list[list[str]]:
    return [line.split("\t") for line in path.read_text().splitlines()]


def _sentences(path: Path) -> list[list[list[str]]]:
    """Each is its words and its tags."""
    blocks = "\n".join(line.strip() for line in path.read_text().split("\n")).split("\n\n")
    rows = ([line.split("\t") for line in block.strip().split("\n")] for block in blocks if block.strip())
    return [[list(column) for column in zip(*each, strict=True)] for each in rows]


def tagging(train: Path, dev: Path) -> tuple[float, float]:
    import transformers
    from seqeval.metrics import f1_score

    training, scored = _sentences(train), _sentences(dev)
    names = sorted({tag for _, tags in training for tag in tags})
    model, tokenizer = open_model("AutoModelForTokenClassification", num_labels=len(names))
    collate = transformers.DataCollatorForTokenClassification(tokenizer)

    def encoded(words: list[str], tags: list[str]) -> tuple[dict[str, Any], list[int | None]]:
        inputs = tokenizer(words, is_split_into_words=True)
        owners = inputs.word_ids()
        firsts = [word if word not in owners[:at] else None for at, word in enumerate(owners)]
        return dict(inputs, labels=[-100 if word is None else names.index(tags[word]) for word in firsts]), firsts

    seconds = train_peer(
        model, [encoded(*each)[0] for each in training], lambda batch: model(**collate(batch)).loss, RECIPES["tagging"]
    )
    found = []
    for words, tags in scored:
        inputs, firsts = encoded(words, tags)
        with torch.no_grad():
            by_word = dict(zip(firsts, model(**collate([inputs])).logits[0].argmax(1).tolist(), strict=True))
        found.append([names[by_word[word]] if word in by_word else "O" for word in range(len(words))])
    return f1_score([tags for _, tags in scored], found), seconds


def multi_label(train: Path, dev: Path) -> tuple[float, float]:
    from sklearn.metrics import f1_score

    model, tokenizer = open_model(
        "AutoModelForSequenceClassification", num_labels=28, problem_type="multi_label_classification"
    )
    training, scored = (
        [
            dict(
                tokenizer(text, truncation=True, max_length=128),
                labels=[float(str(n) in cell.split(",")) for n in range(28)],
            )
            for text, cell, _ in rows
        ]
        for rows in (rows_of(train)[:EMOTION_ROWS], rows_of(dev))
    )
    model.classifier.bias.data = torch.tensor([row["labels"] for row in training]).mean(0).logit(1e-5)

    def outputs(batch: list[Any]) -> Any:
        return model(**tokenizer.pad(batch, return_tensors="pt"))

    seconds = train_peer(model, training, lambda batch: outputs(batch).loss, RECIPES["multi_label"])
    with torch.no_grad():
        found = (
            torch.cat([outputs(scored[at : at + BATCH]).logits for at in range(0, len(scored), BATCH)])
            .sigmoid()
            .numpy()
        )
    truth = np.array([row["labels"] for row in scored])
    return max(
        f1_score(truth, found >= step / 100, average="macro", zero_division=0) for step in range(1, 100)
    ), seconds


def embedding(train: Path, dev: Path) -> tuple[float, float]:
    from scipy.stats import spearmanr
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    torch.manual_seed(0)
    model = SentenceTransformer(MINILM, device="cpu")
    loss = MultipleNegativesRankingLoss(model)

    def loss_of(batch: list[Any]) -> Any:
        return loss([model.preprocess(list(column)) for column in zip(*batch, strict=True)], None)

    seconds = train_peer(model, rows_of(train)[1:], loss_of, RECIPES["embedding"])
    with open(dev, newline="") as stream:
        first, second, scores = zip(*csv.reader(stream), strict=True)
    cosines = (model.encode(list(first)) * model.encode(list(second))).sum(1)
    return spearmanr(cosines, list(map(float, scores))).statistic, seconds


def _table(data: Path) -> Iterator[list[str]]:
    cases = {
        "WNUT-17, F1": (tagging, "ner/wnut17/train.conll", "ner/wnut17/dev.conll", "f1"),
        "GoEmotions, macro F1": (multi_label, "multilabel/goemotions/train.tsv", "multilabel/goemotions/dev.tsv", "f1"),
        "SNLI triplets, Spearman on STS-B": (embedding, "pairs/snli-triplets.tsv", "pairs/stsb/dev.csv", "spearman"),
    }
    for name, (peer, train, dev, score) in cases.items():
        theirs, their_seconds = isolated(peer, data / train, data / dev)
        epochs, rate = RECIPES[peer.__name__]
        summary = briskbert(
            *(
                "--task",
                peer.__name__,
                "--init-from",
                MINILM,
                "--input-files",
                data / train,
                "--validation-files",
                data / dev,
            ),
            *("--epochs", epochs, "--learning-rate", rate, "--batch-size", BATCH, "--max-examples", EMOTION_ROWS),
            *RANDOM_HEAD,
        )
        ours, seconds = summary["scores"][score], summary["train_seconds"]
        yield [
            name,
            f"{100 * theirs:.1f}",
            f"{100 * ours:.1f}",
            f"{their_seconds:.0f} and {seconds:.0f}",
            f"{their_seconds / seconds:.2f}x",
        ]


def main() -> None:
    if "BENCH_DATA" not in os.environ:
        print(f"\nThe tasks are left out. {__doc__.strip().splitlines()[-1]}")
        return
    header = "Data and score", "The peer", "briskbert", "Seconds of training", "Ratio"
    print_table("Fine-tuning a MiniLM", header, _table(Path(os.environ["BENCH_DATA"]).resolve()))
