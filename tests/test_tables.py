"""Reading tables as people save them."""

import json
from pathlib import Path

import numpy as np
import pytest

from briskbert.base.errors import InputError
from briskbert.config.resolve import make_options
from briskbert.data.tokenizer import SPECIAL_TOKENS, Tokenizer
from briskbert.tasks import TASKS
from briskbert.tasks.classification.labels import parse_numbers
from tests.helpers import write

TEXTS = ["Good café, very good", 'He said "bad" twice', "It is good; it is fine", "A bad day out"]
CSV = (
    'text,label\n"Good café, very good",pos\n"He said ""bad"" twice",neg\n'
    "It is good; it is fine,pos\nA bad day out,neg\n"
)
SEMICOLONS = (
    'Text;Label\nGood café, very good;pos\n"He said ""bad"" twice";neg\n'
    '"It is good; it is fine";pos\nA bad day out;neg\n'
)
TSV = "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in zip(TEXTS, ["pos", "neg"] * 2, strict=True))
RECORDS = [{"label": label, "review": text} for text, label in zip(TEXTS, ["pos", "neg"] * 2, strict=True)]
FORMS = {
    "clean.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "cp1252.csv": CSV.encode("cp1252"),
    "semicolons.csv": SEMICOLONS,
    "stated.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Reviews, May 2026;\n;\n" + SEMICOLONS,
    "bare title.csv": "Reviews\nExported on 1 May, by us\n\n" + CSV,
    "empty rows.csv": CSV.replace("neg\n", "neg\n\n,\n"),
    "spaces.csv": CSV.replace(",pos", " , pos ").replace("text,label", " TEXT , Label"),
    "case.csv": CSV[:-4] + "NEG\n",
    "line break.csv": CSV.replace("very good", "very\ngood"),
    "index.csv": "".join(f"{number - 1 if number else ''},{line}\n" for number, line in enumerate(CSV.splitlines())),
    "trailing.csv": CSV.replace("\n", ",\n"),
    "no header.csv": CSV.partition("\n")[2],
    "own names.csv": CSV.replace("text,label", "Bewertung,Urteil"),
    "two headers.csv": CSV.replace("It is", "text,label\nIt is"),
    "total.csv": CSV + "Total,4\n",
    "spelling.csv": CSV.replace("fine,pos", "fine,pos.").replace("out,neg", "out,ｎｅｇ"),
    "plain.tsv": TSV,
    "excel.txt": TSV.replace('He said "bad" twice', '"He said ""bad"" twice"').encode("utf-16"),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=1),
}
TOKENIZER = Tokenizer([*SPECIAL_TOKENS, "good", "bad"], lower_case=True)


def load(path, task="CLASSIFICATION", **values):
    """The label names, each row's texts, and each row's label."""
    options = make_options(task=task, **values)
    own = TASKS[options.run.task](options)
    dataset = own.load([Path(path)], TOKENIZER, options)
    rows = own._read([Path(path)], needs_label=True)
    texts = [[" ".join(text.split()) for text in rows.texts[row]] for row in dataset.rows]
    return own.labels, texts, [dataset.example(index, 0).labels["label"].item() for index in range(len(dataset))]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_files_rows(name):
    assert load(write(name, FORMS[name])) == (("neg", "pos"), [[text] for text in TEXTS], [1, 0, 1, 0])


def test_workbooks_and_parquet():
    import openpyxl
    import pyarrow.parquet

    book = openpyxl.Workbook()
    for row in [["Reviews"], [], ["Label", "Text"], *([number % 2, text] for number, text in enumerate(TEXTS))]:
        book.active.append(row)
    book.save("a.xlsx")
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS, "label": [0.0, 1.0, 0.0, 1.0]}), "a.parquet")
    assert load("a.xlsx") == load("a.parquet") == (("0", "1"), [[text] for text in TEXTS], [0, 1, 0, 1])


@pytest.mark.parametrize("task", ["MRPC", "CLASSIFICATION"])
def test_a_quote_in_a_glue_file_is_text(task):
    """Pitfall 20."""
    content = (
        '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t1\t2\t"He left\tHe went\n0\t3\t4\tShe said so"\tNo\n'
    )
    assert load(write("a.tsv", content), task)[1:] == ([['"He left', "He went"], ['She said so"', "No"]], [1, 0])


GLUE = {
    "COLA": ("s\t1\t\tA b\ns\t0\t*\tC d\n", 1, [1, 0]),
    "SST-2": ("sentence\tlabel\nA b\t1\nC d\t0\n", 1, [1, 0]),
    "QQP": ("id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n0\t1\t2\tA b\tE\t1\n1\t3\t4\tC d\tF\t0\n", 2, [1, 0]),
    "QNLI": ("index\tquestion\tsentence\tlabel\n0\tA b\tE\tnot_entailment\n1\tC d\tF\tentailment\n", 2, [1, 0]),
    "RTE": (
        '{"sentence1": "A b", "sentence2": "E", "label": 1}\n{"sentence1": "C d", "sentence2": "F", "label": 0}\n',
        2,
        [1, 0],
    ),
    "WNLI": ("index\tsentence1\tsentence2\tlabel\n0\tA b\tE\t1\n1\tC d\tF\t0\n", 2, [1, 0]),
    "MNLI": (
        "index\tsentence1_parse\tsentence1\tsentence2\tlabel1\tgold_label\n0\t(\tA b\tE\tx\tcontradiction\n1\t(\tC "
        "d\tF\tx\tneutral\n",
        2,
        [2, 1],
    ),
    "STS-B": (
        "index\tgenre\tsentence1\tsentence2\tscore\n0\tnews\tA b\tE\t4.5\n1\tnews\tC d\tF\t0.250\n",
        2,
        [4.5, 0.25],
    ),
}


@pytest.mark.parametrize("task", GLUE)
def test_glue_layouts(task):
    content, texts, labels = GLUE[task]
    assert load(write("train.tsv", content), task)[1:] == ([["A b", "E"][:texts], ["C d", "F"][:texts]], labels)


@pytest.mark.parametrize(("task", "rows"), [("CoLA", 1043), ("MRPC", 408), ("SST-2", 872), ("STS-B", 625)])
def test_real_glue_files_lose_no_row(shared, task, rows):
    assert len(load(shared / "glue" / task / "dev.tsv", task)[2]) == rows


def test_numbers_with_points_and_commas():
    assert parse_numbers(["3,5", "1.234,5", "-2", "1,250"], str).tolist() == [3.5, 1234.5, -2, 1.25]
    assert parse_numbers(["1,234.5", "2,000", "1e-0"], str).tolist() == [1234.5, 2000, 1]
    assert np.isnan(parse_numbers(["", "NA"], str)).all()
    for cells, words in (
        (["1,234", "5"], "decimals or thousands"),
        (["1", "high"], "not a number"),
        (["inf"], "not a number"),
    ):
        with pytest.raises(InputError, match=words):
            parse_numbers(cells, str)


def test_a_pair_is_cut_as_transformers_cuts_it():
    options = make_options(task="CLASSIFICATION", sequence_length=12)
    pairs = [("good " * a, "bad " * b) for a in range(1, 12) for b in range(1, 12)]
    path = write("a.tsv", "text1\ttext2\tlabel\n" + "".join(f"{a}\t{b}\t{len(a) % 2}\n" for a, b in pairs))
    dataset = TASKS["CLASSIFICATION"](options).load([path], TOKENIZER, options)
    reference = Tokenizer(TOKENIZER.tokens, lower_case=True).backend
    reference.enable_truncation(12)
    for index, pair in enumerate(pairs):
        example, encoding = dataset.example(index, 0), reference.encode(*pair)
        assert (example.ids.tolist(), example.segments.tolist()) == (encoding.ids, encoding.type_ids)


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (CSV, "--label-column lable", ["'lable'", "Did you mean label?"]),
        (CSV, "--text-columns body", ["'body'", "text, label"]),
        ("text\nGood day\nBad day\n", "", ["label", "--label-column"]),
        ("text,rating,category\nGood day,1,a\nBad day,2,b\n", "", ["--label-column"]),
        (CSV + "Good, or not,pos\n", "", ["line 6", "3 cells"]),
        (CSV + '"Never closed,pos\nOther,neg\n', "", ["line 6", "quote"]),
        (CSV.replace("neg", "pos"), "", ["only the label 'pos'"]),
        ("text,label\n", "", ["no rows"]),
        ("", "", ["no rows"]),
    ],
    ids=range(9),
)
def test_a_bad_table_gets_one_message(cli, pretrained, content, flags, words):
    cli.refuses(
        f"--task classification --init-from {pretrained} --input-files {write('a.csv', content)} {flags}",
        "a.csv",
        *words,
    )


def test_a_validation_label_that_training_never_saw(cli, pretrained):
    files = f"--input-files {write('a.csv', CSV)} --validation-files {write('b.csv', CSV + 'So so,neutral')}"
    cli.refuses(f"--task classification --init-from {pretrained} {files}", "b.csv, line 6", "'neutral'", "neg, pos")


def test_rows_that_are_skipped_or_changed_are_counted(cli, pretrained):
    write("a.csv", "Reviews\n" + CSV + "\nNo label,\n,pos\nShouted,POS\n" + "word " * 99 + ",neg\n")
    run = cli(f"--task classification --init-from {pretrained} --input-files a.csv --sequence-length 32 --epochs 1")
    for notice in (
        "1 title rows",
        "1 empty rows",
        "2 rows lack a label or a text",
        "a.csv, line 8",
        "1 labels differ",
        "1 of 6 rows are cut",
    ):
        assert notice in run.log
