"""`predict --output` gives the user's cells back as they were, and loses no answers when it is stopped."""

import csv
import datetime
import decimal
import json
import random
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import briskbert
from briskbert.serve.output import _WRITERS
from briskbert.serve.output.delimited import write_csv
from briskbert.serve.output.redaction import Hidden
from tests.helpers import command_line, run_for_fixture, wait_for, write

TABLES = [suffix for suffix in _WRITERS if suffix != ".npy"]
WORDS = "the soup room boat was is very good bad warm cold Ada London river".split()  # noqa: SIM905
LONG = "the soup was good " * 40


@pytest.fixture(scope="module")
def models(pretrained, tmp_path_factory):
    """With weights so large that each text gets an answer of its own, and the tagger finds entities everywhere."""
    folder, generator = tmp_path_factory.mktemp("models"), torch.manual_seed(0)
    for task in "classification", "tagging", "embedding", "squad":
        short = "--training-steps 1 --no-validation --sequence-length 48"
        run_for_fixture(f"--task {task} --init-from {pretrained} {short}", folder / f"run-{task}")
        model = shutil.copytree(folder / f"run-{task}/model", folder / task) / "model.safetensors"
        weights = safetensors.torch.load(model.read_bytes())
        for name, weight in weights.items():
            weight.normal_(float("Norm.weight" in name), 0.2, generator=generator)
        if task == "tagging":
            tags = json.loads((folder / task / "config.json").read_text())["id2label"].values()
            weights["classifier.bias"] += 3 * torch.tensor([tag.startswith("B-") for tag in tags])
        safetensors.torch.save_file(weights, model)
    return folder


@pytest.fixture
def predict(cli, models):
    def run(flags, *refusal, task="classification", status=0):
        command = f"predict --init-from {models / task} --dtype float {flags}"
        return cli.refuses(command, *refusal) if refusal else cli(command, status)

    return run


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(2, 9))) for _ in range(count)]


def json_lines(name, records):
    return write(name, "".join(json.dumps(record) + "\n" for record in records))


def read_csv(name, **dialect):
    with open(name, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream, **dialect))


def frame(name):
    return {
        ".csv": pd.read_csv,
        ".tsv": lambda path: pd.read_csv(path, sep="\t"),
        ".xlsx": lambda path: pd.read_excel(path, engine="openpyxl"),
        ".parquet": pd.read_parquet,
        ".jsonl": lambda path: pd.read_json(path, lines=True),
    }[Path(name).suffix](name)


def names_here():
    return sorted(path.name for path in Path().iterdir() if path.name != "cache")


# The user's cells


HARMLESS = [
    *("+44 20 7946 0958", "+1 (555) 010-0100", "+44 (0)20 7946", "-5%", "-$3", "-2+3", "@anna", "@anna hello!", "-"),
    *("- John Smith left", "- a good film (but long)", "@anna | @bob", "\tindented", "a=SUM(1)", "=", "-1e-3"),
]
RUNNABLE = [
    *("=1+1", '=HYPERLINK("x") in London', "@SUM(1+1) Ada", "+SUM (1,2)", "-2+3+cmd|' /C calc'!A0", " \t=A1", "＝1+1"),
    *("+1+LOG10(5)", "-c\x01md|x!y", "@a b WEBSERVICE(A1)", r"+'\\host\[a.xls]S'!A1", "-СУММ(1)", "+SUM\n(1)"),
]


def test_only_a_cell_that_could_run_gets_an_apostrophe_and_offsets_fit_it_as_written(predict):
    texts = HARMLESS + RUNNABLE
    pd.DataFrame({"note": texts[::-1], "text": texts}).to_csv("a.csv", index=False)
    log = predict("--input-files a.csv --output b.csv", task="tagging").log
    rows, written = read_csv("b.csv"), HARMLESS + [f"'{text}" for text in RUNNABLE]
    assert [row["text"] for row in rows] == written == [row["note"] for row in rows[::-1]]
    assert f"{2 * len(RUNNABLE)} cells" in log
    found = [(row["text"], entity) for row in rows for entity in json.loads(row["entities"])]
    assert all(text[entity["start"] : entity["end"]] == entity["text"] for text, entity in found)
    assert sum(text.startswith("'") for text, _ in found) > 5
    write_csv(Path("mistakes.csv"), [{"text": text} for text in texts], ["text"], "mistakes.csv")
    assert [row["text"] for row in read_csv("mistakes.csv")] == written


def test_an_answers_offsets_move_with_its_context_alone(predict):
    context = "=A1 Ada wrote it by the river"
    pd.DataFrame({"question": ["Who?", "=Who?"], "context": [context, context[1:]]}).to_csv("a.csv", index=False)
    predict("--input-files a.csv --output b.csv --top 2", task="squad")
    for row in read_csv("b.csv"):
        assert row["context"][int(row["start"]) : int(row["end"])] == row["answer"].removeprefix("'") != ""
        assert all(row["context"][each["start"] :].startswith(each["text"]) for each in json.loads(row["n_best"]))
    predict("--input-files a.csv --output c.csv --context 'Ada wrote it'", task="squad")
    assert all("Ada wrote it"[int(row["start"]) : int(row["end"])] == row["answer"] for row in read_csv("c.csv"))


def test_offsets_count_indents_and_windows_line_ends(predict):
    letter = "Dear Ada,\r\n\r\n  the boat is in London"
    write("a.txt", "    Ada was in London \n\tthe river\n")
    write("a.csv", f'text\r\n"{letter}"\r\n')
    write("letter.txt", letter)
    for flags, texts in (
        ("a.txt", ["    Ada was in London ", "\tthe river"]),
        ("a.csv", [letter]),
        ("letter.txt --documents", [letter]),
    ):
        for text, line in zip(texts, predict(f"--input-files {flags}", task="tagging").lines, strict=True):
            assert line["entities"] and all(text[e["start"] : e["end"]] == e["text"] for e in line["entities"])


@pytest.mark.parametrize(
    ("name", "delimiter", "mark", "output", "wanted"),
    [
        ("a.csv", ";", "\ufeff", "b.csv", ";"),
        ("a.csv", "\t", "", "b.csv", "\t"),
        ("a.tsv", "\t", "", "b.csv", ","),
        ("a.csv", ";", "\ufeff", "b.tsv", "\t"),
    ],
)
def test_the_delimiter_and_the_byte_order_mark_come_back(predict, name, delimiter, mark, output, wanted):
    lines = [["id", "text", "preis"], ["1", "Das Essen war süß", "3.50"], ["2", "Très bien", "04"]]
    write(name, mark + "".join(delimiter.join(line) + "\r\n" for line in lines))
    predict(f"--input-files {name} --output {output}")
    content = Path(output).read_bytes().decode()
    assert content.startswith(f"{mark}id{wanted}")
    assert [line.split(wanted)[:3] for line in content.removeprefix(mark).splitlines()] == lines


def test_a_file_from_a_code_page_comes_back_as_utf_8_that_excel_recognises(predict):
    write("a.csv", "text;n\r\nDas Essen war süß;1\r\n".encode("cp1252"))
    predict("--input-files a.csv --encoding cp1252 --output b.csv")
    assert Path("b.csv").read_bytes().decode().startswith("\ufefftext;n;label;probability\r\nDas Essen war süß;1;")


def test_parquet_columns_keep_their_types(predict):
    count = 1100  # more than a batch
    table = pa.table(
        {
            "text": ["", *sentences(count - 1)],
            "labels": pa.array([None, 1] * (count // 2), pa.int8()),
            "big": pa.array([2**63 + 5] * count, pa.uint64()),
            "when": pa.array(range(1700000000123456789, 1700000000123456789 + count), pa.timestamp("ns", "CET")),
            "price": [decimal.Decimal("1.50")] * count,
            "shop": pa.array(["a", "b"] * (count // 2)).dictionary_encode(),
            "raw": [b"\xff"] * count,
            "nothing": pa.array([None] * count, pa.float32()),
        },
        metadata={"mine": "kept"},
    )
    pq.write_table(table, "a.parquet", row_group_size=300)
    table = pq.read_table("a.parquet")
    predict("--input-files a.parquet --output b.parquet", task="tagging")
    found = pq.read_table("b.parquet")
    assert found.select(table.column_names).equals(table) and found.schema.metadata[b"mine"] == b"kept"
    entities = found["entities"].to_pylist()
    assert entities[0] is None and pa.types.is_list(found["entities"].type)
    predict("'' --output none.parquet", task="tagging")
    assert pq.read_schema("none.parquet").field("entities").type == found["entities"].type
    predict("--input-files a.parquet --output c.parquet --one-row-per entity", task="tagging")
    rows = [row for row, its_entities in enumerate(entities) for _ in its_entities or ()]
    assert pq.read_table("c.parquet")["when"].equals(table["when"].take(rows))


def test_a_workbooks_numbers_and_dates_stay_so(predict):
    day, moment = datetime.datetime(2024, 5, 1), datetime.datetime(2024, 5, 2, 10, 30)
    rows = [("text", "count", "when", "mixed"), ("good soup", 3, day, 1), ("bad room", None, moment, "x")]
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save("a.xlsx")
    predict("--input-files a.xlsx --output b.xlsx")
    assert list(openpyxl.load_workbook("b.xlsx").active.iter_rows(max_col=4, values_only=True)) == rows
    predict("--input-files a.xlsx --output b.parquet")
    found = pq.read_table("b.parquet")
    assert found["count"].type == pa.int64() and found["when"].to_pylist() == [day, moment]
    assert found["mixed"].to_pylist() == ["1", "x"]


@pytest.mark.parametrize("suffix", TABLES)
def test_columns_that_come_late_and_truncated_reach_each_format(predict, suffix):
    records = [{"text": text, "size": 1} for text in sentences(300)]
    json_lines("a.jsonl", records)
    json_lines("b.jsonl", [{"text": LONG, "size": 2.5, "Embedding": "mine"}])
    predict(f"--input-files a.jsonl b.jsonl --output c{suffix}", task="embedding")
    found = frame(f"c{suffix}")
    assert found["Embedding"].dropna().tolist() == ["mine"] and found["size"].tolist() == [1] * 300 + [2.5]
    assert found["predicted_embedding"].notna().all() and "embedding" not in found
    assert found["file"].tolist() == ["a.jsonl"] * 300 + ["b.jsonl"]
    assert found["truncated"].fillna(0).tolist() == [False] * 300 + [True]
    if suffix != ".jsonl":
        assert list(found)[:3] == ["text", "size", "Embedding"] and found["truncated"].dtype == bool


def test_json_lines_keep_their_own_keys(predict):
    records = [{"id": 7, "data": {"text": "good"}, "note": None}, {"id": 8, "data": {"text": "bad"}, "stars": 1.0}]
    json_lines("a.jsonl", records)
    predict("--input-files a.jsonl --text-columns data.text --output b.jsonl")
    for line, record in zip(Path("b.jsonl").read_text().splitlines(), records, strict=True):
        assert line.startswith(json.dumps(record)[:-1] + ', "label": "')


def test_objects_among_lines_of_text_have_their_column_chosen_once(predict):
    remarks = ["bad", "the soup was very good", "the room was very cold", "the boat is very warm"]
    names = ["Ada King of London", "Bo", "Cy", "Di"]
    json_lines("a.txt", [{"customer": name, "remark": text} for name, text in zip(names, remarks, strict=True)])
    assert predict("--input-files a.txt").lines == predict(" ".join(f"'{text}'" for text in remarks)).lines


def test_the_cut_rows_of_an_array_are_listed_beside_it(predict):
    write("a.txt", "\n".join([*sentences(300), LONG, "", LONG]))
    predict("--input-files a.txt --output a.npy", task="embedding")
    assert np.loadtxt("a.npy.truncated").tolist() == [300, 302] and np.load("a.npy").shape == (303, 32)
    Path("a.npy").unlink()
    predict("good --output a.npy", task="embedding")
    assert names_here() == ["a.npy", "a.txt"]
    write("b.npy.truncated", "mine")
    predict("good --output b.npy", "b.npy.truncated", "exists already", task="embedding")


# Documents and entities


def test_documents_and_lines_can_be_traced_to_their_files(predict):
    texts = {"docs/a.txt": "Ada was in London\n\nthe boat, the river\n", "docs/more/b.csv": "text,x\nthe soup,1\n"}
    for name, text in texts.items():
        write(name, text)
    lines = predict("--input-files docs --documents", task="tagging").lines
    assert [line["id"] for line in lines] == list(texts)
    assert [line["entities"] for line in lines] == [
        predict(f"'{text}'", task="tagging").lines[0]["entities"] for text in texts.values()
    ]
    places = [(line["file"], line.get("line")) for line in predict("--input-files docs").lines]
    assert places == [("docs/a.txt", 1), ("docs/a.txt", 2), ("docs/a.txt", 3), ("docs/more/b.csv", None)]
    for line in predict("--input-files docs --documents --question Who?", task="squad").lines:
        assert texts[line["id"]][line["start"] : line["end"]] == line["answer"]


def test_a_tagger_reads_conll_under_any_name(predict):
    write("test.txt", "Ada B-PER\nwas O\nin O\nLondon B-LOC\n\nthe O\nboat O\n\n" * 2)
    wanted = predict("'Ada was in London' 'the boat' " * 2, task="tagging").lines
    assert predict("--input-files test.txt", task="tagging").lines == wanted


@pytest.mark.parametrize("suffix", TABLES)
def test_a_row_for_each_entity(predict, suffix):
    texts = ["", *sentences(5)]
    pd.DataFrame({"shop": list("abcdef"), "text": texts}).to_csv("a.csv", index=False)
    answers = predict("--input-files a.csv", task="tagging").lines
    wanted = [(row, "abcdef"[row], *e.values()) for row, line in enumerate(answers) for e in line["entities"] or ()]
    predict(f"--input-files a.csv --one-row-per entity --output b{suffix}", task="tagging")
    found = frame(f"b{suffix}").astype({"id": int})
    assert list(found) == ["id", "shop", "label", "text", "start", "end", "probability"] and len(wanted) > 5
    assert [tuple(row)[:-1] for row in found.to_numpy()] == [row[:-1] for row in wanted]


def test_redacting_leaves_none_of_an_entitys_words(predict):
    texts = [f"  {text} " for text in sentences(8)]
    answers = predict(" ".join(f"'{text}'" for text in texts), task="tagging").lines
    wanted = list(texts)
    for row, answer in enumerate(answers):
        for entity in reversed(answer["entities"]):
            wanted[row] = f"{wanted[row][: entity['start']]}[{entity['label']}]{wanted[row][entity['end'] :]}"
    assert wanted != texts
    pd.DataFrame({"text": texts, "stars": 3}).to_parquet("a.parquet")
    json_lines("studio.jsonl", [{"id": 1, "data": {"text": text}, "annotations": []} for text in texts])
    predict("--input-files a.parquet --redact --output b.parquet", task="tagging")
    predict("--input-files studio.jsonl --redact --output b.jsonl", task="tagging")
    json_lines("words.jsonl", [{"tokens": text.split()} for text in texts])
    json_lines("prodigy.jsonl", [{"text": text, "spans": [{"text": text}], "answer": "accept"} for text in texts])
    for name in "words", "prodigy":
        predict(f"--input-files {name}.jsonl --redact --output {name}.csv", task="tagging")
    assert all(list(frame(name)) == ["id", "text", "entities"] for name in ("b.jsonl", "words.csv", "prodigy.csv"))
    printed = predict("--input-files a.parquet --redact", task="tagging").lines
    for rows in printed, pq.read_table("b.parquet").to_pylist(), frame("b.jsonl").to_dict("records"):
        assert [row["text"] for row in rows] == wanted
        for row in rows:
            assert all(row["text"][e["start"] : e["end"]] == e["text"] == f"[{e['label']}]" for e in row["entities"])
    for flag in "--redact", "--one-row-per entity":
        predict(f"good {flag}", flag, "needs a tagger")


@pytest.mark.parametrize("suffix", TABLES)
def test_redacting_empties_the_cells_that_repeat_the_text_or_earlier_answers(predict, suffix):
    texts = [f"{text} the boat Ada" for text in sentences(6)]
    found = [line["entities"] for line in predict(" ".join(map(repr, texts)), task="tagging").lines]
    others = {"html": [f"<p>{text.upper()}</p>" for text in texts], "tokens": [text.split() for text in texts]}
    kept = {"name": [entities[0]["text"] for entities in found], "note": ["unrelated"] * 6}
    pd.DataFrame({"text": texts} | others | kept).to_parquet("a.parquet")
    flags = "--text-columns text --input-files"
    predict(f"{flags} a.parquet --output b{suffix}", task="tagging")
    log = predict(f"{flags} b{suffix} --redact --output c{suffix}", task="tagging").log
    result = frame(f"c{suffix}")
    assert not result[["html", "tokens", "entities"]].astype(object).fillna("").to_numpy().any()
    assert result[list(kept)].to_dict("list") == kept
    assert log.count("'name' names an entity") == log.count("'html' repeats") == 1 and "'note'" not in log


def test_a_name_is_found_in_any_script_and_only_as_whole_words():
    hidden = Hidden("부산에서 José met US staff", [{"text": name} for name in ("부산", "José", "US")])
    assert all(map(hidden.is_repeated_in, [["부산에서"], json.dumps([{"text": "\nJose\u0301"}]), {"a": {"US": 1}}]))
    assert not any(map(hidden.is_named_in, ["status", ["Joséphine"], 7, None]))


def test_what_a_sheet_cannot_show_is_text(predict):
    cells = {"day": datetime.date(1850, 1, 1), "size": float("inf"), "late": datetime.timedelta(hours=-1)}
    pq.write_table(pa.Table.from_pylist([{"text": "good"} | cells]), "a.parquet")
    predict("--input-files a.parquet --output b.xlsx")
    _, row = openpyxl.load_workbook("b.xlsx").active.values
    assert row[1:4] == tuple(map(str, cells.values()))


def test_the_warnings_of_a_resumed_job_count_all_of_its_rows(predict):
    lines = [json.dumps({"text": text}) for text in ["", LONG, "=1", *sentences(300), "", LONG, "=2"]]
    flags = "--input-files a.jsonl --long-texts cut --resume --output"
    write("a.jsonl", "\n".join([*lines[:-1], '{"text": "broken']))
    predict(f"{flags} b.csv", "line 306", "starting at this column")
    write("a.jsonl", "\n".join(lines))
    log = predict(f"{flags} b.csv").log
    assert "after the 256 rows" in log and "2 cells could run" in log
    assert re.search("2 of 306 rows have no text.*row 0, row 303", log)
    assert re.search("2 of 306 texts are cut.*row 1, row 304", log)


def test_a_student_gives_its_teachers_values_after_the_sigmoid(cli, models):
    teacher = shutil.copytree(models / "classification", Path("teacher"))
    config = json.loads((teacher / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in ("briskbert", "problem_type", "label2id")}
    config |= {"id2label": {"0": "LABEL_0"}, "sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}}
    (teacher / "config.json").write_text(json.dumps(config))
    weights = safetensors.torch.load_file(teacher / "model.safetensors")
    weights |= {"classifier.weight": weights["classifier.weight"][:1] / 20, "classifier.bias": torch.tensor([-1.0])}
    safetensors.torch.save_file(weights, teacher / "model.safetensors")
    write("a.txt", "\n".join([*sentences(30), LONG]))
    cli("--teacher teacher --unlabelled-files a.txt --training-steps 40 --learning-rate 3e-3 --run-dir student")
    theirs, ours = (cli(f"predict --init-from {name} --input-files a.txt").lines for name in ("teacher", "student"))
    assert [line["value"] for line in ours] == pytest.approx([line["value"] for line in theirs], abs=0.15)


def test_the_commands_own_flags_are_refused_by_load(models):
    with pytest.raises(briskbert.InputError, match="'redact' is a flag of the `predict` command"):
        briskbert.load(models / "tagging", redact=True)


def test_an_answer_that_is_too_long_for_a_cell_goes_on_in_the_next(predict):
    write("a.txt", " ".join(sentences(400)))
    (answer,) = predict("--input-files a.txt", task="tagging").lines
    assert "--one-row-per entity" in predict("--input-files a.txt --output b.xlsx", task="tagging").log
    names, cells = openpyxl.load_workbook("b.xlsx").active.values
    assert names[:3] == ("text", "entities", "entities_2") and json.loads("".join(cells[1:])) == answer["entities"]


# Stopping and going on


def test_the_output_is_checked_before_any_work(cli, predict, monkeypatch):
    write("a.txt", "good\n" * 300 + "word " * 8000)
    for output in "a.txt/b.csv", "b" * 250 + ".csv":
        cli.refuses(f"predict --init-from no/such/model good --output {output}", output, "cannot be written")
    write("b.csv.partial", "mine")
    for flag in "", "--resume":
        predict(f"good --output b.csv {flag}", "b.csv.partial", "Move it away")
    monkeypatch.setattr("briskbert.serve.model.Model.answer", None)
    predict("--input-files a.txt --output b.xlsx", "a.txt, line 301", "too long")
    assert names_here() == ["a.txt", "b.csv.partial"] and Path("b.csv.partial").read_text() == "mine"


@pytest.mark.parametrize("suffix", _WRITERS)
def test_a_mended_line_resumes_to_the_bytes_of_an_unbroken_run(predict, suffix):
    lines = [json.dumps({"text": text}) for text in [LONG, *sentences(600), LONG]]
    flags = f"--input-files a.jsonl --backend pytorch --batch-size 7 --output out/a{suffix}"
    write("a.jsonl", "\n".join([*lines[:555], '{"text": broken', *lines[556:]]))
    predict(flags, "a.jsonl, line 556", "555 rows", f"out/a{suffix}.partial", "--resume", task="embedding")
    kept = Path(f"out/a{suffix}.partial")
    count = len(np.load(kept)) if suffix == ".npy" else len(kept.read_bytes().splitlines()) - suffix.endswith("sv")
    assert count == 555 and not Path(f"out/a{suffix}").exists()
    write("a.jsonl", "\n".join(lines))
    assert "after the 512 rows" in predict(f"{flags} --resume", task="embedding").log
    Path("out").rename("resumed")
    predict(flags, task="embedding")
    resumed, unbroken = ({f.name: f.read_bytes() for f in Path(folder).iterdir()} for folder in ("resumed", "out"))
    assert resumed == unbroken and len(resumed) == 1 + (suffix == ".npy")


def test_resuming_refuses_what_would_mix_two_jobs(predict):
    rows = [f"{text},{row}\n" for row, text in enumerate(sentences(400))]
    flags = "--input-files a.csv --output b.csv"
    write("a.csv", "".join(["text,n\n", *rows[:300], "too,many,cells\n"]))
    predict(flags, "a.csv, line 302")
    kept = Path("b.csv.partial").read_bytes()
    write("a.csv", "".join(["text,n\n", *rows]))
    predict(flags, "b.csv.partial", "--resume")
    predict(f"{flags} --resume", "another model", task="tagging")
    predict(f"{flags} --resume --top 2", "no --top")
    predict(f"{flags} --resume --sequence-length 20", "--sequence-length 48")
    for changed in rows[1:], rows[:100], [*rows[:9], rows[9].replace(",", ",0"), *rows[10:]]:
        write("a.csv", "".join(["text,n\n", *changed]))
        predict(f"{flags} --resume", "no longer begins with")
    write("a.csv", "".join(["text,n\n", *rows]))
    assert Path("b.csv.partial").read_bytes() == kept
    write("b.csv.partial", kept.replace(b"soup", b"Soup", 1))
    predict(f"{flags} --resume", "cannot be continued")
    write("b.csv.partial", kept)
    assert "--batch-size 32" in predict(f"{flags} --resume --batch-size 5").log and len(read_csv("b.csv")) == 400


def test_progress_gives_the_share_and_the_time_left(predict, monkeypatch):
    monkeypatch.setattr("briskbert.base.log._FIRST_LINE_SECONDS", 0)
    table = pd.DataFrame({"text": sentences(1024)})
    table.to_csv("a.csv.gz", index=False)
    table.to_parquet("a.parquet")
    table.to_json("a.json", orient="records")
    for name in "a.csv.gz", "a.parquet", "a.json":
        log = predict(f"--input-files {name} --output {name}.jsonl").log
        assert re.search(r"Answered 256 rows \(25%\), about .* left", log)


@pytest.mark.slow
def test_signals_a_kill_and_a_second_job_change_no_byte(models, predict):
    pd.DataFrame({"text": sentences(20000)}).to_csv("a.csv", index=False)
    flags, kept = "--input-files a.csv --threads 1 --output b.csv --resume", Path("b.csv.partial")
    command = command_line(f"predict --init-from {models / 'classification'} --dtype float {flags}")
    for stops, number in enumerate([signal.SIGKILL, signal.SIGINT, signal.SIGTERM], start=1):
        restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background shell ignores it)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore) as job:
            wait_for(lambda size=stops * 100_000: kept.exists() and kept.stat().st_size > size)
            job.send_signal(signal.SIGSTOP)
            predict(flags, "another job is writing")
            job.send_signal(number)
            job.send_signal(signal.SIGCONT)
            log = job.communicate()[1]
        assert not Path("b.csv").exists() and "Traceback" not in log and ("Going on" in log) == (stops > 1)
        if number != signal.SIGKILL:
            assert job.returncode == 1 and f"{len(read_csv(kept)):,} rows are kept in {kept}" in log
    predict(flags)
    predict("--input-files a.csv --threads 1 --output c.csv")
    assert Path("b.csv").read_bytes() == Path("c.csv").read_bytes() and names_here() == ["a.csv", "b.csv", "c.csv"]


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "room"), [(".csv", 60_000), (".xlsx", 280_000)])
def test_a_full_disk_gets_one_message_and_the_job_goes_on_afterwards(models, predict, suffix, room):
    """The second has room for the answers, but not for the sheet that is made from them."""
    write("a.txt", "\n".join(sentences(2000)))
    flags = f"--input-files a.txt --output b{suffix}"
    done = subprocess.run(
        command_line(f"predict --init-from {models / 'classification'} --dtype float {flags}"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    announcement, message = done.stderr.splitlines()
    assert "Running with" in announcement
    assert done.returncode == 1 and f"b{suffix}: cannot be written" in message and "--resume" in message
    assert "Going on" in predict(f"{flags} --resume").log
    predict(f"--input-files a.txt --output c{suffix}")
    assert Path(f"b{suffix}").read_bytes() == Path(f"c{suffix}").read_bytes() and len(names_here()) == 3


@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_a_teachers_pass_goes_on_where_it_stopped(cli, models, monkeypatch, task):
    from briskbert.backends import session

    write("a.txt", "\n".join(f"{text} {row}" for row, text in enumerate(sentences(200))))
    command = f"--teacher {models / task} --num-layers 1 --unlabelled-files a.txt --training-steps 2 --cache-dir"
    unbroken, collate, batches = cli(f"{command} one"), session.collate, []

    def collate_until_ctrl_c(examples):
        batches.append(len(examples))
        if len(batches) == 3:
            raise KeyboardInterrupt
        return collate(examples)

    monkeypatch.setattr(session, "collate", collate_until_ctrl_c)
    cli(f"{command} two", status=1)
    resumed = cli(f"{command} two")
    assert batches[:5] == [64, 64, 64, 64, 8] and "after the first 128" in resumed.log
    assert resumed.weights == unbroken.weights and not list(Path("two").glob("*.partial"))
    one, two = ({str(f.relative_to(c)): f.read_bytes() for f in Path(c).glob("teacher-*/*")} for c in ("one", "two"))
    assert one == two != {}


@pytest.mark.slow
def test_a_killed_teachers_pass_goes_on(cli, models):
    write("a.txt", "\n".join(f"{text} {row}" for row, text in enumerate(sentences(8000))))
    command = f"--teacher {models / 'classification'} --num-layers 1 --unlabelled-files a.txt --training-steps 2"
    with subprocess.Popen(command_line(f"{command} --cache-dir one --run-dir run")) as job:
        wait_for(lambda: any("examples" in path.read_text() for path in Path("one").glob("*.partial/journal.json")))
        job.kill()
    resumed = cli(f"{command} --cache-dir one --run-dir run")
    assert "goes on after the first" in resumed.log and resumed.weights == cli(f"{command} --cache-dir two").weights
