"""The Python interface of a loaded model."""

import numpy as np
import pandas
import pyarrow
import pytest
import transformers

import briskbert
from tests.helpers import write
from tests.test_foreign_models import publish
from tests.test_model_files import PAIRS, QUERY, TEXTS, embedder, ours, scores


def their_scores(label):
    pairs = [{"text": query, "text_pair": text} for query, text in PAIRS]
    answers = transformers.pipeline("text-classification", "model", top_k=None)(pairs)
    return pytest.approx([each["score"] for row in answers for each in row if each["label"] == label], abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "good"),
    [("match no_match", "match"), ("irrelevant relevant", "relevant"), ("LABEL_0 LABEL_1", "LABEL_1"), ("1 0", "1")],
)
def test_two_classes_rank_by_the_good_one(labels, good):
    publish(id2label=dict(enumerate(labels.split())))
    assert scores(ours("model")) == their_scores(good)


@pytest.mark.parametrize("labels", ["keep toss", "keep maybe toss"])
def test_other_classes_rank_by_the_one_that_is_named(labels):
    publish(id2label=dict(enumerate(labels.split())))
    with pytest.raises(briskbert.InputError, match=r"'keep'.*positive_label"):
        ours("model").rank(QUERY, TEXTS)
    model = ours("model", positive_label="keep")
    assert scores(model) == their_scores("keep") and scores(model, positive_label="Toss") == their_scores("toss")
    with pytest.raises(briskbert.InputError, match="no such label"):
        ours("model", positive_label="kept")


def test_a_model_keeps_its_positive_label(cli):
    publish("BertModel")
    write("a.csv", "query,passage,label\n" + "the drug,helps,keep\nthe drug,schon,toss\n" * 2)
    run = cli("--task classification --init-from model --input-files a.csv --training-steps 1 --positive-label keep")
    cli(f"convert --init-from {run.folder} --output a.onnx")
    wanted = [answer["labels"]["keep"] for answer in ours(run.folder).predict(PAIRS, top=2)]
    assert scores(ours(run.folder)) == wanted and scores(ours("a.onnx")) == pytest.approx(wanted)


def test_ranking_marks_what_it_did_not_read_to_the_end():
    embedder()
    publish(num_labels=1)
    for name, length in ("theirs", 8), ("model", 14):
        assert not any("truncated" in entry for entry in ours(name, sequence_length=length).rank(QUERY, TEXTS))
        model = ours(name, sequence_length=length, long_texts="cut")
        marks = {entry["index"]: entry.get("truncated") for entry in model.rank(QUERY, TEXTS)}
        assert marks == {0: None, 1: True, 2: None}
        assert all(entry["truncated"] is True for entry in model.rank(f"{QUERY} " * 3, TEXTS))


def test_a_table_is_read_by_one_choice_of_columns(cli):
    publish()
    remarks = [
        "helps",
        "the drug helps the drug helps",
        None,
        "the drug helps schon the zol",
        "zol helps the drug the drug",
    ]
    frame = pandas.DataFrame({"who": ["the zol schon", "z", "drug", "zol", "schon"], "remark": remarks}, index=[9] * 5)
    frame.to_csv("a.csv", index=False)
    model, records = ours("model"), frame.to_dict("records")
    wanted = model.predict([remark or "" for remark in remarks])
    printed = cli("predict --init-from model --input-files a.csv --header true --dtype float").lines
    assert [line["probability"] for line in printed] == pytest.approx([answer["probability"] for answer in wanted])
    for table in frame, records, iter(records), pyarrow.Table.from_pandas(frame, preserve_index=False):
        assert model.predict(table) == wanted
    assert model.predict([*records, "helps"])[:5] == wanted and model.predict(frame[:0]) == []


def test_an_empty_text_has_the_vector_that_a_file_gets(cli):
    embedder()
    write("a.txt", "drug\n \nhelps\n")
    cli("predict --init-from theirs --input-files a.txt --output a.npy --dtype float")
    vectors = ours("theirs").embed(["drug", " ", "helps"])
    np.testing.assert_allclose(vectors, np.load("a.npy"), atol=1e-6)
    assert vectors.any(1).tolist() == [True, False, True]


def test_a_wrong_argument_gets_a_message():
    embedder()
    model = ours("theirs")
    for call, words in (
        (lambda: model.embed(["a"], prompt=3), "prompt: 3"),
        (lambda: model.embed(["a"], prompt_name=["query"]), "prompt_name"),
        (lambda: model.embed(np.array(3)), "not a text"),
        (lambda: model.rank("", ["a"]), "query is empty"),
        (lambda: model.rank(["a"], ["a"]), "query"),
        (lambda: model.rank("a", None), "not a text"),
        (lambda: model.rank("a", ["a"], positive_label="yes"), "no classes"),
        (lambda: model.predict({"text": ["a", "b"]}), "DataFrame"),
        (lambda: model.predict([{}]), "Input 0"),
        (lambda: briskbert.load(None), "names no model"),
    ):
        with pytest.raises(briskbert.InputError, match=words):
            call()
    np.testing.assert_array_equal(model.embed(["a"], prompt="\ud83d"), model.embed(["a"], prompt="\ufffd"))
