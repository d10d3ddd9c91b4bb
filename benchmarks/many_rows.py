"""Classifiers from whole sets, by default and with a random head. Each has one run, as one takes up to half an hour."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.classifiers import Answers, Rows, banking, data_folder, figures, ours
from benchmarks.common import RANDOM_HEAD, print_table

RECIPES = {"briskbert": (), "With a random head": RANDOM_HEAD, "With a random head, calibrated": RANDOM_HEAD[:2]}
# On the two large sets the random head is calibrated too, which costs it only the 500 rows that are held out.
PEERS = {"Banking77": "With a random head"} | dict.fromkeys(("SST-2", "GoEmotions"), "With a random head, calibrated")


def _tabbed(path: Path) -> Rows:
    return [(cells[0], cells[1]) for line in path.read_text().splitlines() if (cells := line.split("\t"))]


def sets(data: Path) -> dict[str, tuple[Rows, Rows]]:
    """The rows to train on, and those to test on."""
    folder = data / "multilabel/goemotions"
    names = (folder / "labels.txt").read_text().split()
    emotions = [
        [(text, ";".join(names[int(number)] for number in cell.split(","))) for text, cell in _tabbed(folder / name)]
        for name in ("train.tsv", "test.tsv")
    ]
    return {
        "Banking77": (banking(data, "train"), banking(data, "test")),
        "SST-2": (_tabbed(data / "glue/SST-2/train.tsv")[1:], _tabbed(data / "glue/SST-2/dev.tsv")[1:]),
        "GoEmotions": (emotions[0], emotions[1]),
    }


def _macro_f1(found: Answers, test: Rows) -> float:
    from sklearn.metrics import f1_score
    from sklearn.preprocessing import MultiLabelBinarizer

    columns = MultiLabelBinarizer()
    truth = columns.fit_transform([labels.split(";") for _, labels in test])
    return float(f1_score(truth, columns.transform(found.labels), average="macro", zero_division=0))


def measure(name: str, rows: Rows, test: Rows, recipe: str) -> list[str]:
    has_several = name == "GoEmotions"
    found = ours(rows, [text for text, _ in test], *RECIPES[recipe], *["--task", "multi_label"] * has_several)
    if has_several:
        return [f"{name}, macro F1", recipe, f"{100 * _macro_f1(found, test):.1f}", "", f"{found.seconds:.0f}"]
    return [f"{name}, accuracy", recipe, *figures([found], test)]


def _table(data: Path) -> Iterator[list[str]]:
    return (
        measure(name, *parts, recipe) for name, parts in sets(data).items() for recipe in ("briskbert", PEERS[name])
    )


def main() -> None:
    if data := data_folder():
        print_table("Classifiers from whole sets", ("Data", "", "Score", "ece", "Seconds"), _table(data))
