"""Labels in the layouts of real tools and in random spellings. Each is read back exactly, or refused."""

import csv
import io
import json
import os
import random
import time
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import transformers

from briskbert.base.errors import InputError
from briskbert.config.resolve import make_options
from briskbert.data.labels.layouts import LAYOUTS
from briskbert.training.settings import task_of
from tests.helpers import in_transformers, write

TABLES = int(os.environ.get("BRISKBERT_TABLES", 150))  # for each seed
NAMES = ["food", "price", "service"]
SETS = [["service", "food"], [], ["food"], ["service"], ["price", "food"], ["price"], ["service", "price"], ["food"]]
CLASSES = ["food", "price", "service", "food", "service", "price", "food", "service"]
TEXTS = [f"This is what guest number {row} wrote" for row in range(40)]
SEVERAL, ONE, VALUE = "MULTI_LABEL", "CLASSIFICATION", "REGRESSION"


def read(path, task, known=(), **options):
    """What training would learn of each text: a value, or each label's share. None stands for unknown."""
    found, rows = task_of(make_options(task=task, **options), known).read_rows([Path(path)], needs_label=True)
    found, targets = found._targets(rows, training=True)
    learned = {}
    for (text, *_), target in zip(rows.texts, targets.tolist(), strict=True):
        if task == VALUE:
            learned[text] = None if np.isnan(target) else round(target, 2)
        elif np.all(np.less(target, 0)):
            learned[text] = None
        else:
            pairs = zip(found.labels, target, strict=True) if isinstance(target, list) else [(found.labels[target], 1)]
            learned[text] = {name: round(share, 2) if share > 0 else None for name, share in pairs if share}
    return learned


def meant(*rows):
    """From lists of names, single names, and what `read` gives as it is."""
    rows = [[row] if isinstance(row, str) else row for row in rows]
    return {
        text: dict.fromkeys(row, 1) if isinstance(row, list) else row for text, row in zip(TEXTS, rows, strict=False)
    }


def sheet(header, rows, texts=TEXTS):
    stream = io.StringIO()
    cells = ([text, *(row if isinstance(row, tuple) else [row])] for text, row in zip(texts, rows, strict=False))
    csv.writer(stream).writerows([["text", *header.split(",")], *cells])
    return stream.getvalue()


def lines(records, texts=TEXTS):
    return "".join(json.dumps({"text": text} | record) + "\n" for text, record in zip(texts, records, strict=False))


def vector(labels, yes=1, no=0):
    return tuple(yes if name in labels else no for name in NAMES)


def mapping(labels, yes=1, no=0):
    return dict(zip(NAMES, vector(labels, yes, no), strict=True))


def padded(labels):
    return (*labels, "", "")[:2]


def choices(labels):
    return labels[0] if len(labels) == 1 else {"choices": labels}


def studio_tasks(sets):
    def done(labels):
        return [{"result": [{"from_name": "aspect", "type": "choices", "value": {"choices": labels}}][: len(labels)]}]

    tasks = [{"id": n, "data": {"text": TEXTS[n]}, "annotations": done(labels)} for n, labels in enumerate(sets)]
    return json.dumps([*tasks, {"id": 99, "data": {"text": TEXTS[30]}, "annotations": []}])


def studio_rows(sets):
    rows = [{"id": n, "text": TEXTS[n], "annotator": 1, "annotation_id": n + 1, "lead_time": n / 9} for n in range(8)]
    rows = [row | ({"aspect": choices(labels)} if labels else {}) for row, labels in zip(rows, sets, strict=True)]
    return [*rows, {"id": 99, "text": TEXTS[30], "annotator": None, "annotation_id": None}]


def studio_csv(sets):
    rows = ({key: json.dumps(v) if isinstance(v, dict) else v for key, v in row.items()} for row in studio_rows(sets))
    return pandas.DataFrame(rows, dtype=object).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)


def prodigy_choices(sets):
    options = [{"id": name, "text": name.title()} for name in NAMES]
    answers = [{"accept": labels, "answer": "accept"} for labels in sets] + [{"accept": ["food"], "answer": "ignore"}]
    return lines([{"options": options, "_task_hash": n, "_view_id": "choice"} | each for n, each in enumerate(answers)])


def for_each_label(sets, record):
    pairs = [(text, name, name in labels) for name in NAMES for text, labels in zip(TEXTS, sets, strict=False)]
    return lines([record(name, applies) for _, name, applies in pairs], [text for text, *_ in pairs])


def prodigy_binary(sets):
    return for_each_label(sets, lambda name, applies: {"label": name, "answer": "accept" if applies else "reject"})


def dummies(sets, **keywords):
    columns = pandas.get_dummies(pandas.Series([labels[0] for labels in sets]), **keywords)
    return columns.assign(text=TEXTS[: len(sets)]).to_csv()


def in_pandas(orient):
    return lambda sets: pandas.DataFrame({"text": TEXTS[: len(sets)], "labels": sets}).to_json(orient=orient)


def in_cells(spell, name="labels"):
    return lambda sets: sheet(name, map(spell, sets))


FORMS = {  # those that hold one class or several labels
    "tuple.csv": in_cells(lambda labels: str(tuple(labels))),
    "set.csv": in_cells(lambda labels: str(set(labels))),
    "numpy.csv": in_cells(lambda labels: str(np.array(labels))),
    "postgres.csv": in_cells(lambda labels: "{" + ",".join(labels) + "}"),
    "sharepoint.csv": in_cells(";#".join),
    "fullwidth.csv": in_cells("，".join),
    "hashes.csv": in_cells("#".join, "label"),
    "bullets.csv": in_cells(lambda labels: "\n".join(f"- {name}" for name in labels)),
    "dots.csv": in_cells(lambda labels: "; ".join(f"•{name}" for name in labels)),
    "bytes.csv": in_cells(lambda labels: str(";".join(labels).encode()) if labels else ""),
    "byte-lists.csv": in_cells(lambda labels: str([name.encode() for name in labels])),
    "redcap.csv": lambda sets: sheet("food,price,service", [vector(s, "Checked", "Unchecked") for s in sets]),
    "dashes.csv": lambda sets: sheet("food,price,service", [vector(labels, "x", "—") for labels in sets]),
    "booleans.csv": lambda sets: sheet("food,price,service", [vector(labels, "t", "f") for labels in sets]),
    "mapping.csv": in_cells(lambda labels: json.dumps(mapping(labels)), "cats"),
    "words.jsonl": lambda sets: lines({"labels": mapping(labels, "yes", "no")} for labels in sets),
    "spacy.jsonl": lambda sets: lines({"cats": mapping(labels, 1.0, 0.0)} for labels in sets),
    "spacy.json": lambda sets: json.dumps([[t, {"cats": mapping(s)}] for t, s in zip(TEXTS, sets, strict=False)]),
    "german.csv": lambda sets: sheet("food,price,service", [vector(labels, "ja", "nein") for labels in sets]),
    "doccano.csv": lambda sets: sheet("id,label,Comments", [(n, "#".join(s), "") for n, s in enumerate(sets)]),
    "doccano.jsonl": lambda sets: lines({"id": n, "label": s, "Comments": []} for n, s in enumerate(sets)),
    "studio.json": studio_tasks,
    "studio-min.json": lambda sets: json.dumps(studio_rows(sets)),
    "studio.csv": studio_csv,
    "prodigy-choice.jsonl": prodigy_choices,
    "prodigy-binary.jsonl": prodigy_binary,
    "melted.jsonl": lambda sets: for_each_label(sets, lambda name, applies: {"variable": name, "value": int(applies)}),
    **{f"{orient}.json": in_pandas(orient) for orient in ("records", "columns", "index", "split", "table", "values")},
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_labels_that_were_written(name):
    assert read(write(name, FORMS[name](SETS)), SEVERAL) == meant(*SETS)
    assert read(write(name, FORMS[name]([[label] for label in CLASSES])), ONE) == meant(*CLASSES)
    with pytest.raises(InputError):
        read(write(name, FORMS[name](SETS)), ONE)


@pytest.mark.parametrize("name", ["studio.json", "studio.csv", "prodigy-choice.jsonl", "doccano.csv", "german.csv"])
def test_predicting_reads_the_texts_that_training_does(name):
    requests = task_of(make_options(task=SEVERAL)).processor.read_requests(write(name, FORMS[name](SETS)))
    assert [request.texts for request in requests][:8] == [(text,) for text in TEXTS[:8]]


ONES = [[label] for label in CLASSES]
LONG = [(text, name) for text, labels in zip(TEXTS, SETS, strict=False) for name in labels]
COLUMNS = [vector(labels) for labels in SETS]
JOINED = list(map(";".join, SETS))
VOTES = [("a", "a", "b"), ("b", "b", "b"), ("a", "", "b"), ("", "N/A", "")]
SHARES = meant({"a": 0.67, "b": 0.33}, "b", {"a": 0.5, "b": 0.5}, None)
UNDONE = ["TBD", "??", "(blank)", "-----", "<null>", "not yet labelled"]
BOX = "a (b, c; d)"
READINGS = {  # a task, a file, what it means, and any options
    "angle.csv": (SEVERAL, sheet("tags", ["".join(f"<{n}>" for n in s) for s in SETS]), meant(*SETS)),
    "bare.csv": (SEVERAL, sheet("tags", ["[a b, c]", "[a b]", "[c]", "[]"]), meant(["a b", "c"], "a b", "c", [])),
    "r.csv": (SEVERAL, sheet("labels", ['c("a", "b, c")', "a", "character(0)"]), meant(["a", "b, c"], "a", [])),
    "serial.csv": (SEVERAL, sheet("labels", ["a, b, and c", "c"]), meant(["a", "b", "c"], "c")),
    "levels.csv": (ONE, sheet("label", ["INFO"] * 9 + ["ERROR"]), meant(*["INFO"] * 9, "ERROR")),
    "faults.csv": (ONE, sheet("label", ["error", "wish"] * 5), meant(*["error", "wish"] * 5)),
    "remarks.csv": (
        SEVERAL,
        sheet("id,label,Comments", [(n, cell, "") for n, cell in enumerate(JOINED)]),
        meant(*SETS),
    ),
    "filled.csv": (SEVERAL, sheet("labels", [cell or 0 for cell in JOINED]), meant(*SETS)),
    "sharp.csv": (SEVERAL, sheet("id,label,Comments", [(1, "C##F#", ""), (2, "C#", "")]), meant(["C#", "F#"], "C#")),
    "floats.csv": (
        SEVERAL,
        sheet("labels", [str(np.array(row, float)) for row in COLUMNS]),
        meant(*SETS),
        {"label_names": NAMES},
    ),
    "vectors.csv": (SEVERAL, sheet("labels", ["1,1,0", "0,0,1"]), meant(NAMES[:2], "service"), {"label_names": NAMES}),
    "siblings.csv": (SEVERAL, sheet("label1,label2", map(padded, SETS)), meant(*SETS)),
    "second.csv": (SEVERAL, sheet("label,label 2", map(padded, SETS)), meant(*SETS)),
    "own.csv": (SEVERAL, sheet("main,other", map(padded, SETS)), meant(*SETS), {"label_columns": ["main", "other"]}),
    "long.csv": (
        SEVERAL,
        sheet("label", [name for _, name in LONG], [text for text, _ in LONG]),
        {text: labels for text, labels in meant(*SETS).items() if labels},
    ),
    "raters.csv": (
        SEVERAL,
        sheet("rater_id,label", [(1, "a"), (1, "b"), (2, "a"), (1, "b")], TEXTS[:1] * 3 + TEXTS[1:]),
        meant({"a": 1, "b": 0.5}, "b"),
    ),
    "notes.csv": (SEVERAL, sheet("food,price,service,notes", [(*row, "") for row in COLUMNS]), meant(*SETS)),
    "shares.csv": (
        SEVERAL,
        sheet("a,b", [(1, 0.67), (0, 1), (1, "20%")]),
        meant({"a": 1, "b": 0.67}, "b", {"a": 1, "b": 0.2}),
    ),
    "gaps.csv": (
        SEVERAL,
        sheet("a,b", [(1, 0), (0, 1), (1, ""), ("", "")]),
        meant("a", "b", {"a": 1, "b": None}, None),
    ),
    "marks.csv": (SEVERAL, sheet("labels", [*JOINED, "#N/A", "NULL", "?"]), meant(*SETS, None, None, None)),
    "null.jsonl": (SEVERAL, lines([*({"labels": s} for s in SETS), {"labels": None}, {}]), meant(*SETS, None, None)),
    "lists.csv": (SEVERAL, sheet("labels", [*map(str, SETS), ""]), meant(*SETS, None)),
    "rest.csv": (
        SEVERAL,
        sheet("labels", ["a;b", "", "a", "b"]),
        meant(["a", "b"], None, "a", "b"),
        {"empty_labels": "unlabelled"},
    ),
    "header.csv": (SEVERAL, sheet("labels", JOINED) + "Text,LABELS\n", meant(*SETS)),
    "fast.txt": (
        SEVERAL,
        f"__label__a __label__b {TEXTS[0]}\n__label__b {TEXTS[1]}\n{TEXTS[2]}\n",
        meant(["a", "b"], "b", None),
    ),
    "arrays.jsonl": (
        ONE,
        "".join(json.dumps(row) + "\n" for row in zip(TEXTS, CLASSES, strict=False)),
        meant(*CLASSES),
    ),
    "one-hot.csv": (ONE, sheet("label", ["0,0,1", "1,0,0", ""]), meant("2", "0", None)),
    "dummies.csv": (ONE, dummies(ONES), meant(*CLASSES)),
    "prefixed.csv": (ONE, dummies(ONES, prefix="label", dtype=int), meant(*CLASSES)),
    "annotators.csv": (ONE, sheet("annotator1,annotator2,annotator3", VOTES), SHARES),
    "people.csv": (ONE, sheet("Ann,Bo,Cy", VOTES), SHARES, {"label_columns": ["Ann", "Bo", "Cy"]}),
    "votes.jsonl": (ONE, lines({"labels": list(filter(None, row))} for row in VOTES), SHARES),
    "counts.csv": (
        ONE,
        sheet("a,b", [(4, 2), (0, 6), (3, 3)]),
        meant(*list(SHARES.values())[:3]),
        {"label_columns": ["a", "b"]},
    ),
    "share.csv": (
        ONE,
        sheet("spam", [0.25, 1, 0]),
        meant({"0": 0.75, "1": 0.25}, "1", "0"),
        {"label_columns": ["spam"]},
    ),
    "spam.jsonl": (ONE, lines({"label": "SPAM", "answer": a} for a in ("accept", "reject")), meant("SPAM", "not SPAM")),
    "restated.csv": (ONE, sheet("label,label_text", [(0, "a"), (1, "b")] * 2), meant(*"0101")),
    "escapes.csv": (ONE, sheet("label", [str("café".encode()), "'bar'", "u'pub'"]), meant("café", "bar", "pub")),
    "signs.csv": (ONE, sheet("label", ["- effect", "+ effect", "effect"]), meant("- effect", "+ effect", "effect")),
    "scale.csv": (ONE, sheet("label", ["--", "-", "+", "++"]), meant("--", "-", "+", "++")),
    "board.csv": (ONE, sheet("label", ["To Do", "Done"]), meant("To Do", "Done")),
    "undone.csv": (ONE, sheet("label", ["a", "b", *UNDONE, "No label"]), meant("a", "b", *[None] * 7)),
    "undone-sets.csv": (SEVERAL, sheet("labels", [*JOINED, *UNDONE]), meant(*SETS, *[None] * 6)),
    "undone-values.csv": (VALUE, sheet("label", [1, 2, *UNDONE]), meant(1, 2, *[None] * 6)),
    "form.csv": (SEVERAL, sheet("labels", ["a (b, c; d), e", "e", "a (b, c; d)"]), meant([BOX, "e"], "e", BOX)),
    "coded.csv": (
        VALUE,
        sheet("label", [1, 2.5, "-999.0", "k.A.", "N/A"]),
        meant(1, 2.5, None, None, None),
        {"missing_labels": ["-999", "k.A."]},
    ),
    "coded-raters.csv": (VALUE, sheet("rater_1,rater_2", [(1, 99), (2, 3)]), meant(1, 2.5), {"missing_labels": ["99"]}),
    "percent.csv": (VALUE, sheet("label", [12, 60, 99, 88]), meant(12, 60, 99, 88)),
    "polar.csv": (VALUE, sheet("label", [-1, 0, 1]), meant(-1, 0, 1)),
    "mean.csv": (VALUE, sheet("rater_1,rater_2", [(1, 2), ("3,5", ""), ("", "")]), meant(1.5, 3.5, None)),
}


@pytest.mark.parametrize("name", READINGS)
def test_a_layout_means_what_its_writer_meant(name):
    task, content, expected, *options = READINGS[name]
    assert read(write(name, content), task, **dict(*options)) == expected


def with_column(name, cells):
    return sheet(f"{name},food,price,service", [(cell, *row) for cell, row in zip(cells, COLUMNS, strict=False)])


QUESTIONS = {  # a task, a file, words of the message, and options that answer it
    "rating": (SEVERAL, with_column("rating", [1, 2, 3, 4, 5] * 2), "'food'", {"label_columns": NAMES}),
    "sentiment": (SEVERAL, with_column("sentiment", ["pos", "neg"] * 4), "'food'", {"label_columns": NAMES}),
    "flag": (SEVERAL, with_column("paid", [True, False] * 4), "'paid' may be a label", {"label_columns": NAMES}),
    "check": (SEVERAL, with_column("is_verified", [1, 0] * 4), "'is_verified'", {"label_columns": NAMES}),
    "odd": (SEVERAL, with_column("cost", ["$1", "$0"] * 4), "'cost'", {"label_columns": NAMES}),
    "and": (SEVERAL, sheet("labels", map(" & ".join, SETS)), "--label-separator '&'", {"label_separator": "&"}),
    "single": (SEVERAL, sheet("labels", CLASSES), "no row has two", {"label_separator": "none"}),
    "always": (SEVERAL, sheet("labels", [f"{c};all" for c in CLASSES]), "every row", {"label_column": "labels"}),
    "rest": (SEVERAL, sheet("labels", JOINED + [""] * 9), "line 10", {"empty_labels": "unlabelled"}),
    "values": (SEVERAL, sheet("labels", ["a:1;b:0", "a:0;b:1"]), "and its value", {"exact_labels": True}),
    "comma": (
        SEVERAL,
        sheet("labels", ["Food, drink", "Food, drink, bar", "bar"] * 2),
        "only come",
        {"label_separator": ","},
    ),
    "quoted": (SEVERAL, sheet("labels", ['"a, b"', "c", "c,d"]), "no whole list", None),
    "cut": (SEVERAL, sheet("labels", ["['a', 'b", "a", "a,b"]), "no whole list", None),
    "case": (SEVERAL, sheet("labels", ["US;C", "us;C", "D"]), "'US' and 'us'", {"exact_labels": True}),
    "unsure": (ONE, sheet("label", ["a", "b", "a?"]), "doubtful 'a'", {"missing_labels": ["a?"]}),
    "todo": (
        ONE,
        sheet("label", ["a", "b", "todo", "?"]),
        "--missing-labels todo '?'",
        {"missing_labels": ["todo", "?"]},
    ),
    "no label": (SEVERAL, sheet("labels", [*JOINED, "no label"]), "'no label'", {"empty_labels": "negative"}),
    "merged": (ONE, sheet("label", ["a", "", "", "b", "", ""]), "merged cells", {"empty_labels": "unlabelled"}),
    "code": (VALUE, sheet("label", [1, 3, 5, 99, 98]), "--missing-labels 98 99", {"missing_labels": ["98", "99"]}),
    "negative code": (VALUE, sheet("label", [10, 5000, -999]), "--missing-labels=-999", {"missing_labels": [""]}),
    "rater's code": (VALUE, sheet("rater_1,rater_2", [(1, 9), (2, 3)]), "9 may be", {"missing_labels": ["9"]}),
    "word": (VALUE, sheet("label", [1, 2, "k.A."]), "--missing-labels=k.A.", {"missing_labels": ["k.A."]}),
    "numbers": (VALUE, sheet("genre,V,A", [("a", 1, 2), ("a", 3, 1)]), "column 'V' or 'A'.", {"label_column": "V"}),
    "counts": (SEVERAL, sheet("a,b", [(0, 1), (1, 0)] * 4 + [(3, 0)]), "number of voters", None),
    **{
        f"{task} {cell}": (task, sheet("label", [*usual * 5, cell]), repr(cell), {"exact_labels": False})
        for task, usual in ((ONE, ["a", "b"]), (SEVERAL, ["a;b", "b"]))
        for cell in (
            "PARSE_ERROR",
            "Error: no reply",
            "**a**",
            "Label: b",
            "The class is a.",
            "a. It is all about that",
        )
    },
    "prose": (SEVERAL, sheet("labels", ["a, b", "c", "a, b and c", "b and c"]), "with ','", {"label_separator": ","}),
    "zero-shot": (
        SEVERAL,
        lines({"labels": names, "scores": [0.9, 0.1]} for names in (["a", "b"], ["c", "a"], ["b", "c"])),
        "'scores'",
        {"label_column": "labels"},
    ),
    "nameless": (
        ONE,
        sheet("label,label_text", [(0, "a"), (1, "b"), (-1, "")] * 2),
        "--missing-labels=-1",
        {"missing_labels": ["-1"]},
    ),
    "reason": (
        ONE,
        sheet("label,llm_reason", zip(CLASSES, TEXTS[9:], strict=False)).replace("text", "headline"),
        "--text-columns headline",
        {"text_columns": ["headline"]},
    ),
    "shifted": (
        ONE,
        "label,text,\n"
        + "".join(f"{n % 2},{text},\n" if n < 30 else f"1,link{n},{text}\n" for n, text in enumerate(TEXTS)),
        "look shifted",
        None,
    ),
    "ditto": (ONE, sheet("label", ["a", '"', "b"]), "the row above", {"exact_labels": True}),
    "two ways": (ONE, sheet("label", ["bad", "good", 0, 1]), "other rows name", {"exact_labels": True}),
    "yes": (ONE, sheet("label", ["yes", "no", "TRUE"]), "a yes or a no", {"exact_labels": True}),
    "votes": (ONE, sheet("label", ["a,a,b", "a,a,a", "b,b,b"]), "several labels", {"exact_labels": True}),
    "rejected": (ONE, sheet("label,status", [("a", "ok"), ("b", "rejected")]), "'status'", {"label_column": "label"}),
    "padded": (SEVERAL, sheet("labels", [[0, 1], [2, -1]]), "pads", {"missing_labels": ["-1"]}),
    "vectors": (ONE, sheet("label", ["1,0,1", "0,1,0"]), "several labels", {"exact_labels": True}),
    "one case": (ONE, sheet("label", ["IT", "it", "HR"]), "'IT' and 'it'", {"exact_labels": False}),
    "second": (ONE, sheet("label,label2", map(padded, SETS)), "'label2'", {"label_column": "label"}),
    "fixed": (
        ONE,
        sheet("label,new label", [("a", ""), ("b", "a"), ("b", "")]),
        "'new label'",
        {"label_column": "label"},
    ),
    "stance": (
        ONE,
        sheet("target,stance", zip(CLASSES, ["pro", "con"] * 4, strict=True)),
        "'stance'",
        {"label_column": "stance"},
    ),
    "long": (ONE, READINGS["long.csv"][1], "other labels in other rows", {"label_column": "label"}),
    "first": (ONE, dummies(ONES, drop_first=True), "none of the classes", {"empty_labels": "unlabelled"}),
    "fractions": (ONE, sheet("label", [0, 0.33, 0.67, 1]), "--task regression", {"label_columns": ["label"]}),
    "pair": (
        ONE,
        sheet("query,label", zip(TEXTS[9:], CLASSES, strict=False)),
        "--text-columns query text",
        {"text_columns": ["text"]},
    ),
    "scores": (
        VALUE,
        sheet("score,toxicity", [(12, 0.1), (3, 0.7), (5, 0.4)]),
        "'toxicity'",
        {"label_column": "toxicity"},
    ),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_second_reading_is_a_question_that_a_flag_answers(name):
    task, content, words, options = QUESTIONS[name]
    with pytest.raises(InputError) as refusal:
        read(write("a.csv", content), task)
    assert "a.csv" in str(refusal.value) and words in str(refusal.value)
    assert options is None or any(read("a.csv", task, **options).values())


@pytest.mark.parametrize("task", LAYOUTS)
def test_line_ends_inside_a_cell_do_not_matter(task):
    labels = ["1,2", "2", "1"] if task == SEVERAL else [1, 2, 1]
    content = sheet("label", labels, [f"{text}\nand more" for text in TEXTS]).replace("\r\n", "\n")
    windows = write("b.csv", content.replace("\n", "\r\n").encode())
    assert read(write("a.csv", content.encode()), task) == read(windows, task)
    assert next(task_of(make_options(task=task)).processor.read_requests(windows)).texts == (f"{TEXTS[0]}\nand more",)


def test_a_model_keeps_labels_that_have_decoration():
    known = ("b'neg'", "b'pos'")
    assert read(write("a.csv", sheet("label", known)), ONE, known) == meant(*known)


def test_whole_numbers_from_pandas_get_no_warning_about_spelling(caplog):
    assert read(write("a.csv", sheet("label", [0.0, 1.0, ""])), ONE) == meant("0", "1", None)
    assert "spelling" not in caplog.text
    read(write("b.csv", sheet("label", [0, 1, 1.0])), ONE)
    assert "spelling" in caplog.text


def test_ten_thousand_columns_take_seconds():
    names = ",".join(f"l{at}" for at in range(10_000))
    write("a.csv", sheet(names, [tuple(int(at % 9 == row) for at in range(10_000)) for row in range(9)]))
    start = time.process_time()
    assert sum(map(len, read("a.csv", SEVERAL).values())) == 10_000
    assert time.process_time() - start < 20  # with a pass over the names for each column, it is minutes


VOCABULARIES = [
    NAMES,
    ["good service", "bad food", "long wait", "fair price"],
    ["A", "B", "C", "D"],
    ["料理", "値段", "接客"],
    ["self-harm", "hate_speech", "anti-vax", "spam"],
    ["C++", "C#", "node.js", "R&D"],
    ["3", "7", "12", "40"],
]
JOINTS = [
    ";",
    "; ",
    ",",
    ", ",
    "|",
    " | ",
    "#",
    ";#",
    "\n",
    "、",
    " ",
    "/",
    " / ",
    "+",
    " & ",
    " and ",
    "::",
    "~",
    "•",
    "_",
]
BRACKETS = ["", "", "", "[]", "()", "{}", "<>"]
QUOTES = ["", "", "'", '"']
YES_AND_NO = [
    (1, 0),
    (1.0, 0.0),
    (True, False),
    ("Y", "N"),
    ("x", ""),
    ("oui", "non"),
    ("on", "off"),
    (1, -1),
    ("✓", "✗"),
]


def random_file(rng, task):
    """Its text, and what it means."""
    names = rng.choice(VOCABULARIES)
    sizes = [1] * 9 if task == ONE else [2, 1, 3, *rng.choices([0, 1, 1, 2], k=6)]
    sets = [[name] for name in names] + [rng.sample(names, size) for size in sizes]
    rng.shuffle(sets)
    joint, brackets, quote = rng.choice(JOINTS), rng.choice(BRACKETS), rng.choice(QUOTES)
    yes, no = rng.choice(YES_AND_NO)
    column, expected = rng.choice(["labels", "Label", "tags", "Thema"]), meant(*sets)
    match rng.choice(["joined", "joined", "joined", "columns", "mapping", "values", "siblings"]):
        case "joined" if task == SEVERAL:
            rows = [brackets[:1] + joint.join(quote + n + quote for n in labels) + brackets[1:] for labels in sets]
        case "joined":
            rows = [str(labels) for labels in sets] if brackets else [labels[0] for labels in sets]
        case "columns":
            column, rows = ",".join(names), [tuple(yes if n in labels else no for n in names) for labels in sets]
        case "mapping":
            rows = [rng.choice([str, json.dumps])({n: yes if n in labels else no for n in names}) for labels in sets]
        case "values":
            sign = rng.choice([":", "=", ": "])
            rows = ["; ".join(f"{n}{sign}{yes if n in labels else no}" for n in names) for labels in sets]
        case _:
            column, rows = ",".join(f"{column} {n}" for n in (1, 2, 3)), [(*s, "", "", "")[:3] for s in sets]
    return sheet(column, rows), expected


@pytest.mark.parametrize("task", [SEVERAL, ONE])
@pytest.mark.parametrize("seed", range(2))
def test_labels_in_any_spelling_are_read_exactly_or_refused(task, seed):
    rng, refused = random.Random(seed), 0
    for _ in range(TABLES):
        content, expected = random_file(rng, task)
        try:
            assert read(write("a.csv", content.encode()), task) == expected, content
        except InputError:
            refused += 1
    assert refused < 0.7 * TABLES


@pytest.mark.parametrize("task", [ONE, SEVERAL])
def test_shares_of_votes_are_learned_with_the_loss_of_transformers(cli, pretrained, task):
    shares = [(0.75, 0.25, 0), (0, 1, 0), (0.2, 0.2, 0.6), (1, 0, 0)]
    write("a.csv", sheet("a,b,c", [*shares, ("", "", "")]))
    write("b.csv", sheet("label", ["a", "b", "c"], TEXTS[9:]))
    run = cli(
        f"--task {task} --init-from {pretrained} --input-files a.csv --validation-files b.csv --training-steps 1 "
        "--learning-rate 0 --no-dropout --dtype float --calibrate false"
    )
    inputs = transformers.AutoTokenizer.from_pretrained(run.folder / "model")(
        TEXTS[:4], padding=True, return_tensors="pt"
    )
    logits, functional = in_transformers(run.folder / "model")(**inputs).logits, torch.nn.functional
    loss = functional.cross_entropy if task == ONE else functional.binary_cross_entropy_with_logits
    assert run.losses == pytest.approx([loss(logits, torch.tensor(shares)).item()], rel=1e-5)
    assert run.scores["examples"] == 3


@pytest.mark.parametrize("task", [ONE, SEVERAL])
def test_training_on_keeps_the_models_labels(cli, pretrained, task):
    first = cli(f"--task {task} --init-from {pretrained} --input-files {write('a.csv', dummies(ONES))} --epochs 1")
    write("b.csv", dummies([["food"], ["noise"], ["noise"]]))
    run = cli(f"--init-from {first.folder} --input-files b.csv --validation-files a.csv --epochs 1")
    assert list(run.json("model/config.json")["id2label"].values()) == [*NAMES, "noise"]
    assert "no example of 2 of the model's labels: price, service" in run.log


def test_f1_is_that_of_the_good_class_and_a_wide_confusion_table_is_left_out(cli, pretrained):
    command = f"--task {ONE} --init-from {pretrained} --input-files a.csv --validation-files a.csv --training-steps 1"
    for labels, flag, positive in (
        (["match", "no_match"], "", 0),
        (["a" * 60, "b" * 60], "--positive-label " + "a" * 60, 0),
    ):
        write("a.csv", sheet("label", [labels[0]] * 5 + [labels[1]] * 3))
        run = cli(f"{command} {flag}")
        assert run.scores["positive_label"] == labels[positive]
        assert run.scores["f1"] == pytest.approx(run.scores["per_class"][labels[positive]]["f1"])
        assert ("true \\ predicted" in run.log) == (not flag)


@pytest.mark.parametrize("options", [{}, {"text_columns": ["text"]}, {"label_column": "tag"}])
def test_the_listed_examples_of_a_class_are_not_joined(options):
    lists = [TEXTS[row : row + 2] for row in range(0, 16, 2)]
    intents = [{"tag": name} for name in NAMES]
    for path in write("a.jsonl", lines(intents, lists)), write("a.csv", sheet("tag", NAMES, lists)):
        with pytest.raises(InputError, match="'text' lists several texts of one class"):
            read(path, ONE, **options)
    assert read(write("words.jsonl", lines(intents, map(str.split, TEXTS))), ONE, **options) == meant(*NAMES)
    paragraphs = write("parts.jsonl", lines([{"tag": name} for name in CLASSES], lists))
    assert list(read(paragraphs, ONE, **options)) == list(map(" ".join, lists))


def test_a_switch_that_marks_the_split_is_no_rival():
    rows = [(name, row % 3 == 0) for row, name in enumerate(CLASSES)]
    for name in "training", "is_validation", "Dev set":
        assert read(write("a.csv", sheet(f"intent,{name}", rows)), ONE) == meant(*CLASSES)
    with pytest.raises(InputError, match="also in 'needs_training'"):
        read(write("a.csv", sheet("intent,needs_training", rows)), ONE)
    topics = write("b.csv", sheet("training,pay", [(1, 0), (0, 1), (1, 1)]))
    assert read(topics, SEVERAL) == meant("training", "pay", ["training", "pay"])


@pytest.mark.parametrize("joined", ["|".join, str])
def test_a_list_that_repeats_the_columns_of_labels_is_no_rival(joined):
    rows = [(joined(labels), *vector(labels)) for labels in SETS]
    assert read(write("a.csv", sheet("label_list,food,price,service", rows)), SEVERAL) == meant(*SETS)
    rows[2] = (joined(["food", "price"]), *rows[2][1:])
    with pytest.raises(InputError, match="also in 'label_list'"):
        read(write("a.csv", sheet("label_list,food,price,service", rows)), SEVERAL)


def test_the_top_of_a_sorted_file_may_have_a_label_on_every_row(cli):
    sets = [["food"], ["food", "price"], ["food", "service"]] * 3
    assert read(write("a.csv", sheet("labels", map(";".join, sets))), SEVERAL) == meant(*sets)
    assert "'food' applies to every row" in cli("inspect a.csv --task multi_label").log
    with pytest.raises(InputError, match="every row"):
        read(write("b.csv", sheet("labels,shop", [(";".join(each), "north") for each in sets])), SEVERAL)


def test_a_label_without_a_column_is_unknown_and_numbers_are_no_new_labels():
    assert read(write("a.csv", sheet("a,b", [(1, 0), (0, 1)])), SEVERAL, ("a", "c"))[TEXTS[0]] == {"a": 1, "c": None}
    task = task_of(make_options(task=ONE), ("bad", "good"))
    object.__setattr__(task.settings, "task_is_given", False)
    task, rows = task.read_rows([write("b.csv", sheet("label", [0, 1]))], needs_label=True)
    with pytest.raises(InputError, match="--label-names"):
        task._targets(rows, training=True)
