"""Every reader of text, against every way that people save and name a file.

What belongs to one reader alone is in FORMS of test_corpus.py and test_tables.py, and in test_squad.py.
"""

import gzip
import json
import os
import shlex
from pathlib import Path

import pytest

from briskbert.base.files import find_files
from briskbert.config.resolve import make_options
from briskbert.data.readers.documents import Paragraphs
from briskbert.data.readers.squad import read_questions
from briskbert.data.readers.table import read_table
from briskbert.data.tokenizer_classes import SPECIAL_TOKENS
from briskbert.data.tokenizer_files import load_tokenizer
from tests.helpers import SAMPLES, TINY, in_new_process, in_transformers, write

QUESTION = {"id": "q", "question": "Où?", "context": "Au café.", "answers": [{"text": "café", "answer_start": 3}]}


def corpus(name):
    return list(filter(None, Paragraphs(*find_files([name]))))


def table(name):
    return [cells for _, cells in read_table(*find_files([name])).rows]


def squad(name):
    return [(q.text, q.context[q.answers[0].start :]) for q in read_questions(find_files([name]))]


def preset(name):
    return [make_options(name)[key] for key in ("learning_rate", "label_column")]


# The file's suffix and text, its reader, and what that must give.
READERS = {
    "corpus": (".txt", "Au café.\nIt costs €3.\n", corpus, ["Au café.", "It costs €3."]),
    "JSON corpus": (".jsonl", '{"text": "Au café."}\n{"text": "€3"}\n', corpus, ["Au café.", "€3"]),
    "vocabulary": (
        ".txt",
        "\n".join([*SPECIAL_TOKENS, "Café", "€\n"]),
        lambda n: load_tokenizer(n).tokens[5:],
        ["Café", "€"],
    ),
    "CSV": (".csv", 'text,label\n"Café, €3",a\nNo,b\n', table, [["Café, €3", "a"], ["No", "b"]]),
    "TSV": (".tsv", "text\tlabel\nCafé, €3\ta\nNo\tb\n", table, [["Café, €3", "a"], ["No", "b"]]),
    "SQuAD": (".json", json.dumps([QUESTION], ensure_ascii=False, indent=1) + "\n", squad, [("Où?", "café.")]),
    "SQuAD lines": (".jsonl", (json.dumps(QUESTION, ensure_ascii=False) + "\n") * 2, squad, [("Où?", "café.")] * 2),
    "JSON preset": (".json", '{\n"learning_rate": 2e-4,\n"label_column": "Qualité"\n}\n', preset, [2e-4, "Qualité"]),
    "YAML preset": (".yaml", "learning_rate: 2e-4\nlabel_column: Qualité\n", preset, [2e-4, "Qualité"]),
}
SAVINGS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian, no mark": lambda text: text.encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "no last line end": lambda text: text.rstrip().encode(),
    "empty last lines": lambda text: (text + "\n\n").encode(),
    "spaces at line ends": lambda text: text.replace("\n", " \n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}
NAMES = ["my data", "set [1]", "daten für 東京", "~/home", "~draft"]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("reader", READERS)
def test_however_it_is_saved(reader, saving):
    suffix, text, read, wanted = READERS[reader]
    assert read(str(write(f"a{suffix}", SAVINGS[saving](text)))) == wanted


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reader", READERS)
def test_wherever_it_is_saved(reader, name, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    suffix, text, read, wanted = READERS[reader]
    write(os.path.expanduser(f"{name}/{name[2:]}{suffix.upper()}"), text)
    assert read(f"{name}/{name[2:]}{suffix.upper()}") == wanted


def test_a_run_in_an_awkward_folder_is_resumed_opened_and_plotted(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("set [1] é/a.txt", (SAMPLES / "corpus/validation.txt").read_text())
    place = shlex.quote("~/set [1] é")
    command = f"{TINY} --input-files {place}/*.txt --run-dir {place}/run --cache-dir {place}/c --log-dir {place}/l"
    cli(f"{command} --training-steps 1")
    assert "Resuming after step 1" in cli(f"{command} --training-steps 2 --resume").log
    assert cli(f"predict --init-from {place}/run 'a [MASK]'").lines and cli(f"inspect {place}/run").out
    cli(f"plot {place}/run -o {place}/a.png")
    cli(f"convert --init-from {place}/run/model.onnx --output {place}/again")
    cli(f"schedule linear --parameters 1 0 --output-path {place}/rates.json")
    assert in_transformers("set [1] é/again") and Path("set [1] é/a.png").exists() and not Path("~").exists()


@pytest.mark.slow
def test_an_ascii_locale_changes_nothing(pretrained):
    settings = {"env": os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}, "encoding": "utf-8"}
    answer = in_new_process(f"predict --init-from {pretrained}", input="Café 東京 [MASK]", **settings).stdout
    assert json.loads(answer)["text"].startswith("Café 東京 ")
