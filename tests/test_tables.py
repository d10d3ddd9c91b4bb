"""Reading tables as people save them."""

import dataclasses
import gzip
import json
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from briskbert.base.errors import InputError
from briskbert.config.resolve import make_options
from briskbert.data.labels.names import parse_numbers
from briskbert.data.readers.documents import Paragraphs
from briskbert.data.readers.squad import Answer, Question, read_questions
from briskbert.data.readers.table import read_table
from briskbert.data.tokenizer_classes import SPECIAL_TOKENS
from briskbert.data.vocabulary import learned_tokenizer
from briskbert.training.settings import task_of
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
    "ruled.tsv": TSV.replace("label\n", "label\n---\t:---:\n"),
    "qualtrics.csv": CSV.replace("label\n", 'label\nYour view,How was it?\n"{""ImportId"":""Q1""}",{}\n'),
    "surveymonkey.csv": CSV.replace("label\n", "label\nOpen-Ended Response,Response\n"),
    "excel.txt": TSV.replace('He said "bad" twice', '"He said ""bad"" twice"').encode("utf-16"),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}, indent=1),
    **{f"pandas {own}.json": pd.DataFrame(RECORDS).to_json(orient=own) for own in ("columns", "index", "split")},
    "pandas numbered.csv": pd.DataFrame(zip(TEXTS, ["pos", "neg"] * 2, strict=True)).to_csv(index=False),
    "dates.csv": "created,query,label\n" + "".join(f"2024-01-05 10:00,{line}\n" for line in CSV.splitlines()[1:]),
    "spill.csv": CSV.replace("\n", ",,\n").replace("text,label", "v2,v1").replace("out,neg,", "out,neg,stray"),
    "missing labels.csv": CSV
    + "".join(f"No idea,{mark}\n" for mark in ("N/A", "#N/A", "nan", "NULL", "#REF!", "-", "-1")),
    "one in a list.jsonl": "\n".join(json.dumps(row | {"label": [row["label"]]}) for row in RECORDS),
    "packed.csv.gz": gzip.compress(CSV.encode()),
}
TOKENIZER = learned_tokenizer([*SPECIAL_TOKENS, "good", "bad"], lower_case=True)


def prepared(options, path):
    task = task_of(options)
    return task.read(dataclasses.replace(task.settings, files=(Path(path),)), None, lambda texts: TOKENIZER)


def load(path, task="CLASSIFICATION", **values):
    """The label names, each row's texts, and each row's label."""
    options = make_options(task=task, **values)
    found = prepared(options, path)
    dataset, (_, rows) = found.training, found.task.read_rows([Path(path)], needs_label=True)
    texts = [[" ".join(text.split()) for text in rows.texts[row]] for row in dataset.rows]
    return found.task.labels, texts, [dataset.example(index, 0).labels["label"].item() for index in range(len(dataset))]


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
        (["4.125", "3,5", "0.125"], "decimals or thousands"),
        (["1", "high"], "not a number"),
        (["inf"], "not a number"),
    ):
        with pytest.raises(InputError, match=words):
            parse_numbers(cells, str)


def test_a_pair_is_cut_as_transformers_cuts_it():
    options = make_options(task="CLASSIFICATION", sequence_length=12)
    pairs = [("good " * a, "bad " * b) for a in range(1, 12) for b in range(1, 12)]
    path = write("a.tsv", "text1\ttext2\tlabel\n" + "".join(f"{a}\t{b}\t{len(a) % 2}\n" for a, b in pairs))
    dataset = prepared(options, path).training
    reference = learned_tokenizer(TOKENIZER.tokens, lower_case=True).backend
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
        ('text,label\nGood,pos\n"Best ever,pos\nSlow,neg\nOnly 9",neg\nBad,neg\n', "", ["line 3", "line 5", "quote"]),
        ("text,label,note\nGood,pos,\nSlow, cold,neg\nNever,neg,\nFine,pos,\n", "", ["line 3", "'cold'"]),
        (",text\n7,The soup\n3,The bread\n9,The cheese\n", "", ["no label column"]),
        ("Feedback,Source,Aspect\nGood soup,tweet,food\nNever again,review,quality\n", "", ["'Source' or 'Aspect'"]),
        ("text,label\nLate,a\nTwice,b\nBoth,a;b\n", "", ["line 4", "several labels"]),
        ("text\tlabel\nLate\t0\nTwice\t2\nBoth\t2,0\n", "", ["line 4", "several labels"]),
        ('{"text": "a", "labels": ["x"]}\n{"text": "b", "labels": ["x", "y"]}', "", ["line 2", "several labels"]),
        ("text,label\nZupa była świetna,a\nObsługa była zła,b\n".encode("cp1250"), "", ["była", "--encoding"]),
        ("text,tags\nLate,a\nTwice,b\nBoth,a b\nAgain,b a\n", "", ["line 4", "several labels"]),
        ("text,text,label\nA b c d,E f g h,a\nI j k l,M n o p,b\n", "", ["2 columns"]),
    ],
    ids=range(19),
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
    short = "--sequence-length 32 --long-texts cut --epochs 1"
    run = cli(f"--task classification --init-from {pretrained} --input-files a.csv {short}")
    for notice in (
        "1 title rows",
        "1 empty rows",
        "2 rows lack a label or a text",
        "a.csv, line 8",
        "1 labels differ",
        "1 of 6 rows are cut",
    ):
        assert notice in run.log


@pytest.mark.parametrize(
    ("content", "values", "texts"),
    [
        ("text,label\nRing me,call\nText,sms\n", {}, ["Ring me", "Text"]),
        ("text,spam\nWin now,spam\nSee you,ham\n", {}, ["Win now", "See you"]),
        ("place,say,y\nPlace,A b,1\nYork,C d,0\n", {"text_columns": ["say"]}, ["A b", "C d"]),
        ("Quality,3\nIt was slow,1\nAverage.,3\n", {}, ["Quality", "It was slow", "Average."]),
        ("text,label\nDas war „süß“,a\nSpaß“,b\n£5,a".encode("cp1252"), {}, ["Das war „süß“", "Spaß“", "£5"]),
        ("text,label\nbyła,a\nzła,b\n".encode("cp1250"), {"encoding": "cp1250"}, ["była", "zła"]),
        ("text:label\na,b:x\nc;d:y\n", {"delimiter": ":"}, ["a,b", "c;d"]),
    ],
    ids=range(7),
)
def test_flags_come_first_then_known_names_and_no_row_is_dropped_for_its_text(content, values, texts):
    assert load(write("a.csv", content), **values)[1] == [[text] for text in texts]


def test_a_last_row_that_sums_the_others_is_no_example():
    content = "text,score\nA b,1.5\nC d,2\nE f,4\nTotal,"
    assert load(write("a.csv", f"{content}7.5"), "REGRESSION")[2] == [1.5, 2, 4]
    assert load(write("b.csv", f"{content}3"), "REGRESSION")[2] == [1.5, 2, 4, 3]


def test_a_sheet_of_notes_or_of_labels_is_not_taken_for_the_data():
    notes, codes = pd.DataFrame({"About": ["Made in May"]}), pd.DataFrame({"label": ["pos"], "description": ["Good"]})
    data = pd.DataFrame(RECORDS)
    for name, sheets in {"a": (notes, data), "b": (data, notes, codes), "c": (codes, data)}.items():
        with pd.ExcelWriter(f"{name}.xlsx") as book:
            for number, sheet in enumerate(sheets):
                sheet.to_excel(book, sheet_name=f"s{number}", index=False)
    assert load("a.xlsx") == load("b.xlsx") == load(write("a.csv", CSV))
    with pytest.raises(InputError, match=r"'s0', or in 's1'.*--sheet"):
        load("c.xlsx")


def test_a_label_in_merged_cells_is_each_rows():
    with pd.ExcelWriter("a.xlsx", engine="openpyxl") as book:
        pd.DataFrame({"text": TEXTS, "label": ["pos", None, "neg", None]}).to_excel(book, index=False)
        for cells in "B2:B3", "B4:B5":
            book.sheets["Sheet1"].merge_cells(cells)
    assert read_table(Path("a.xlsx")).cells(1) == ["pos", "pos", "neg", "neg"]


def test_an_opendocument_sheet():
    rows = [["text", "label"], *([text, str(at)] for at, text in enumerate("abc"))]
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    table = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile("a.ODS", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="May">{table}</table:table>')
    assert read_table(Path("a.ODS")).cells(0) == ["a", "b", "c"]


def test_a_sheet_by_name_or_number():
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"text": ["Old", "Older"], "label": [0, 1]}).to_excel(book, sheet_name="2025")
        pd.DataFrame(RECORDS).to_excel(book, sheet_name="May")
    assert load("a.xlsx", sheet="may") == load("a.xlsx", sheet="2") == load(write("a.csv", CSV))
    with pytest.raises(InputError, match="only 2025, May"):
        load("a.xlsx", sheet="June")


@pytest.mark.parametrize(
    ("cells", "values", "names"),
    [
        ("-1 0 1", {}, ("-1", "0", "1")),
        ("-1 0 1", {"missing_labels": ["-1"]}, ("0", "1")),
        ("none mild severe", {}, ("mild", "none", "severe")),
        ("EU NA APAC", {}, ("APAC", "EU", "NA")),
        ("+ - ?", {}, ("+", "-", "?")),
        ("250 250.0 1.1", {}, ("1.1", "250")),
        ("250 250.0 1.1", {"exact_labels": True}, ("1.1", "250", "250.0")),
    ],
)
def test_which_cells_are_classes(cells, values, names):
    assert load(write("a.csv", "text,label\n" + "".join(f"A b,{c}\n" for c in cells.split())), **values)[0] == names


def test_a_parquet_files_own_class_names_are_used():
    import pyarrow.parquet

    features = json.dumps({"info": {"features": {"label": {"names": ["pos", "neg"], "_type": "ClassLabel"}}}})
    table = pyarrow.table({"text": TEXTS, "label": [0, 1, -1, 1]}).replace_schema_metadata({"huggingface": features})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert load("a.parquet")[::2] == (("pos", "neg"), [0, 1, 1])


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "parquet", "json", "jsonl"])
def test_a_corpus_and_questions_come_in_any_table(suffix):
    def saved(name, rows):
        frame, path = pd.DataFrame(rows), Path(f"{name}.{suffix}")
        writers = {"csv": frame.to_csv, "tsv": partial(frame.to_csv, sep="\t"), "xlsx": frame.to_excel}
        writers |= {"parquet": frame.to_parquet, "json": frame.to_json}
        writers.get(suffix, partial(frame.to_json, orient="records", lines=True))(path)
        return path

    corpus = saved("corpus", {"id": range(4), "text": TEXTS, "stars": [5, 1, 4, 2]})
    assert list(Paragraphs(corpus)) == [*(part for text in TEXTS for part in (text, "")), ""]
    answers = {"text": ["The lid"], "answer_start": [5]}
    row = {"id": "q1", "context": "Yes. The lid broke.", "question": "What broke?", "answers": answers}
    assert read_questions([saved("questions", [row])]) == [
        Question("q1", "What broke?", "Yes. The lid broke.", [Answer("The lid", 5)])
    ]


def test_mrqa_answers_are_at_their_spans():
    question = {"qid": "q", "question": "Where?", "answers": ["Oslo"], "detected_answers": [{"char_spans": [[6, 9]]}]}
    lines = {"header": {"split": "train"}}, {"context": "Oslo, Oslo", "qas": [question]}
    assert read_questions([write("a.jsonl", "\n".join(map(json.dumps, lines)))])[0].answers == [Answer("Oslo", 6)]


def test_a_label_stays_on_its_line_of_the_log_and_is_not_masked(cli, pretrained):
    write("a.csv", 'text,label\nA b,"x\nERROR forged"\nC d,monkey=banana\n')
    run = cli(f"--task classification --init-from {pretrained} --input-files a.csv --validation-files a.csv")
    assert "\nERROR forged" not in run.log and "x\\nERROR forged" in run.log and "monkey=banana" in run.log
