"""Each route's answers, beside those of `predict` and of the Python API."""

import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers import AutoTokenizer

import briskbert
from briskbert.base.errors import InputError
from briskbert.server.models import named_sources
from briskbert.server.routes import ROUTES
from tests.helpers import SAMPLES, TASK_NAMES, write
from tests.server.running import serving

WORDS = [*(SAMPLES / "corpus/train.txt").read_text().split()[:2000], "é", "猫", "😀", "\t", "\r\n"]
TEXTS = ["the soup was good", "a cold day", "who wrote it"]
LONG = "the soup was good and hot " * 30


def random_inputs(chooser, model, count):
    def text(longest):
        words = chooser.choices(WORDS, k=chooser.choice([1, 3, 8, longest]))
        return " ".join(["the", *words, *["[MASK]"] * model.spec.predicts_words])

    longest = 12 if model.spec.predicts_words else 150
    return [[text(8), text(longest)] if model.processor.texts_per_request == 2 else text(longest) for _ in range(count)]


@pytest.mark.parametrize("task", TASK_NAMES)
def test_our_route_gives_what_predict_prints(cli, server, models, loaded, task):
    inputs = random_inputs(random.Random(0), loaded[task], 12)
    usual = {"squad": ("question", "context"), "reranking": ("query", "passage")}.get(task, ["text"])
    names = loaded[task].options.fine_tuning.text_columns or usual
    rows = [dict(zip(names, [each] if isinstance(each, str) else each, strict=True)) for each in inputs]
    rows = [{"id": f"r{at}"} | row for at, row in enumerate([*rows, dict.fromkeys(names, "")])]
    write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    printed = cli(f"predict --init-from {models / task} --input-files rows.jsonl --top 3").lines
    assert server("/answer", model=task, inputs=rows, top=3) == printed
    numbered = [line | {"id": str(at)} for at, line in enumerate(printed)]
    assert server(f"/models/{task}/answer", inputs=[*inputs, ""], top=3) == numbered


def test_under_concurrent_load_each_answer_is_predicts_bit_for_bit(server, loaded):
    chooser, asked = random.Random(1), []
    for _ in range(200):
        task = chooser.choice(TASK_NAMES)
        inputs = random_inputs(chooser, loaded[task], chooser.choice([1, 1, 1, 2, 20]))
        asked.append({"model": task, "inputs": inputs, "top": chooser.choice([None, 2])})
    with ThreadPoolExecutor(24) as clients:
        answers = list(clients.map(lambda body: server("/answer", **body), asked))
    for body, answered in zip(asked, answers, strict=True):
        expected = loaded[body["model"]].predict(body["inputs"], body["top"])
        assert answered == [{"id": str(at)} | each for at, each in enumerate(expected)]


def test_a_row_that_cannot_be_answered_leaves_the_others(server):
    good, bad, kept = server(
        "/answer", model="pretraining", inputs=["a [MASK]", "no mask", {"id": 7, "text": "[MASK]"}]
    )
    assert good["masks"] and bad["masks"] is None and "no [MASK]" in bad["error"] and kept["id"] == "7"
    server.refuses("/answer", {"model": "pretraining", "inputs": "no mask"}, 422, "no [MASK]")
    server.refuses("/answer", {"model": "tagging", "inputs": [{"text": "a"}, {"body": "b"}]}, 422, "different fields")
    server.refuses("/models/tagging", {"inputs": "a", "parameters": {"ignore_labels": ["x"]}}, 422, "the types are")
    server.refuses("/answer", {"model": "squad", "inputs": "who?"}, 422, "a question and its context")


def test_openais_embeddings(server, loaded, models):
    expected, answer = loaded["embedding"].embed(TEXTS), server("/v1/embeddings", input=TEXTS)
    assert [each["embedding"] for each in answer["data"]] == expected.tolist()
    assert [each["index"] for each in answer["data"]] == [0, 1, 2] and answer["model"] == "embedding"
    tokens = sum(map(len, AutoTokenizer.from_pretrained(models / "embedding/model")(TEXTS)["input_ids"]))
    assert answer["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    (packed,) = server("/v1/embeddings", input=TEXTS[1], encoding_format="base64")["data"]
    assert base64.b64decode(packed["embedding"]) == expected[1].astype("<f4").tobytes()
    server.refuses("/v1/embeddings", {"input": "a", "dimensions": 33}, 422, "32")
    server.refuses("/v1/embeddings", {"input": ["a", ""]}, 400, "Text 1 is empty")
    assert [each["id"] for each in server("/v1/models")["data"]] == TASK_NAMES
    assert server("/v1/models/squad")["task"] == "squad"


@pytest.mark.parametrize("ids", [[5, 6], [[5, 6]]])
def test_token_ids_are_refused_with_the_remedy(server, ids):
    server.refuses("/v1/embeddings", {"input": ids}, 400, "check_embedding_ctx_length=False")
    server.refuses("/embed", {"inputs": ids}, 400, "no token ids")


def test_teis_vectors_have_unit_length_and_may_be_shortened(server, loaded):
    own = loaded["embedding"].embed(TEXTS)
    for dimensions in None, 8:
        short = own[:, :dimensions]
        expected = short / np.linalg.norm(short, axis=1, keepdims=True)
        np.testing.assert_allclose(server("/embed", inputs=TEXTS, dimensions=dimensions), expected, atol=1e-6)
    assert server("/embed", inputs=TEXTS[0], normalize=False) == own[:1].tolist()
    cosines = own[1:] @ own[0] / np.linalg.norm(own[1:], axis=1) / np.linalg.norm(own[0])
    found = server("/similarity", inputs={"source_sentence": TEXTS[0], "sentences": TEXTS[1:]})
    np.testing.assert_allclose(found, cosines, atol=1e-6)


def test_a_cut_text_says_so_and_can_be_refused_or_cut_on_the_left(server):
    reply = server.send("/v1/embeddings", {"input": ["short", LONG]})
    assert [each.get("truncated") for each in reply.json["data"]] == [None, True] and reply.headers[
        "x-truncated"
    ] == "1"
    server.refuses("/embed", {"inputs": ["short", LONG], "truncate": False}, 422, "Text 1", "48 tokens")
    server.refuses("/models/embedding", {"inputs": LONG, "parameters": {"truncation": False}}, 422, "48 tokens")
    for side, same, other in ("right", LONG + "end", "start " + LONG), ("Left", "start " + LONG, LONG + "end"):
        vectors = server("/embed", inputs=[LONG, same, other], truncation_direction=side)
        assert vectors[0] == vectors[1] != vectors[2]


def test_prompts(models):
    model = briskbert.load(models / "embedding", device="cpu")
    folder = write(
        "model/config_sentence_transformers.json", json.dumps({"prompts": {"query": "q: ", "document": "d: "}})
    ).parent
    for path in (models / "embedding/model").iterdir():
        if not (folder / path.name).exists():
            (folder / path.name).symlink_to(path)
    with serving("--init-from model") as server:
        expected = model.embed(["q: soup"]).tolist()
        assert server("/embed", inputs="soup", prompt_name="query", normalize=False) == expected
        assert [server("/answer", inputs="soup", prompt="q: ")[0]["embedding"]] == expected
        server.refuses("/embed", {"inputs": "soup", "prompt_name": "other"}, 422, "query, document")
        assert server("/rerank", query="soup", texts=TEXTS) == briskbert.load("model").rank("soup", TEXTS)
        assert server("/", inputs="soup") == server("/embed", inputs="soup")  # A lone model needs no name.
        server.refuses("/v1/embeddings", {"model": "text-embedding-3-small", "input": "a"}, 404, "only model")


def test_reranking_in_each_protocol(server, loaded):
    passages = [*TEXTS, ""]
    raw = loaded["regression"].rank("soup", passages)
    assert server("/models/regression/rerank", query="soup", texts=passages, raw_scores=True) == raw
    expected = [(each["index"], pytest.approx(1 / (1 + np.exp(-each["score"])), abs=1e-12)) for each in raw]
    found = server("/models/regression/rerank", query="soup", texts=passages, return_text=True)
    assert [(each["index"], each["score"]) for each in found] == expected
    assert all(each["text"] == passages[each["index"]] for each in found)
    documents = [{"title": "a", "text": text} for text in passages]
    for path, given in ("/v1/rerank", documents), ("/v2/rerank", passages):
        results = server(path, model="regression", query="soup", documents=given, top_n=2, return_documents=True)[
            "results"
        ]
        assert [(each["index"], each["relevance_score"]) for each in results] == expected[:2]
        assert all(each["document"]["text"] == passages[each["index"]] for each in results)
    asked = {"model": "regression", "query": "soup"}
    by_fields = server("/v1/rerank", **asked, documents=documents, rank_fields=["title", "text"])["results"]
    assert by_fields == server("/v1/rerank", **asked, documents=[f"a\n{text}" for text in passages])["results"]
    assert server("/models/embedding/rerank", query="soup", texts=TEXTS) == loaded["embedding"].rank("soup", TEXTS)
    server.refuses("/v1/rerank", asked | {"documents": [{"body": "b"}]}, 422, "Document 0", "rank_fields")
    server.refuses("/rerank", {"query": "a", "documents": ["b"]}, 400, "/v1/rerank")


@pytest.mark.parametrize(("task", "key"), [("classification", "labels"), ("multi_label", "probabilities")])
def test_teis_scores_are_predicts(server, loaded, task, key):
    one = TEXTS[: loaded[task].processor.texts_per_request]
    scores = loaded[task].predict([one], top=100)[0][key]
    expected = [{"label": label, "score": score} for label, score in scores.items()]
    assert server("/predict", model=task, inputs=one) == expected
    assert server("/predict", model=task, inputs=[one, one]) == [expected, expected]
    assert server(f"/models/{task}", inputs=[one], parameters={"top_k": 1}) == [expected[:1]]
    server.refuses("/predict", {"model": task, "inputs": TEXTS}, 422, '[["a"], ["b"]]')


def test_a_regressors_score_is_its_value(server, loaded):
    (answer,) = loaded["regression"].predict([TEXTS[:2]])
    assert [each["score"] for each in server("/predict", model="regression", inputs=TEXTS[:2])] == [answer["value"]]


def test_tokens_are_transformers(server, models):
    text = "Héllo 😀 wor[MASK]lds"
    theirs = AutoTokenizer.from_pretrained(models / "tagging/model")(text, return_offsets_mapping=True)
    (tokens,) = server("/tokenize", model="tagging", inputs=text)
    assert [token["id"] for token in tokens] == theirs["input_ids"]
    assert [(token["start"] or 0, token["stop"] or 0) for token in tokens] == theirs["offset_mapping"]
    assert server("/tokenize", model="tagging", inputs=text, add_special_tokens=False) == [tokens[1:-1]]


def test_a_field_without_effect_is_named_or_refused(server):
    reply = server.send("/v1/embeddings", {"input": "a", "dimension": 3, "a\r\nb: c": 1, "user": "u", "other": None})
    assert reply.headers["x-ignored"] == "dimension, ?, user" and "b" not in reply.headers
    assert server.send("/models/tagging", {"inputs": "a", "parameters": {"stride": 3}}).headers["x-ignored"] == "stride"
    warnings = server("/v2/rerank", model="reranking", query="a", documents=["b"], priority=1)["meta"]["warnings"]
    assert warnings == ["`priority` has no effect here."]
    server.refuses("/answer", {"model": "tagging", "inputs": "a", "tpo": 1}, 422, "tpo")
    server.refuses("/models/tagging", {"inputs": "a", "parameters": {"aggregation_strategy": "none"}}, 400, "whole")


def test_a_body_as_clients_really_send_it(server, loaded):
    expected = loaded["embedding"].embed(["a \ufffd 😀 \\ud83d"]).tolist()
    body = rb'{"inputs": "a \ud83d \uD83D\uDE00 \\ud83d", "normalize": false}'
    assert server.send("/embed/?x=1", b"\xef\xbb\xbf" + body, {"content-type": "text/plain"}).json == expected
    assert server.send("/embed", iter([body[:9], body[9:]])).json == expected  # in chunks, without a length


def test_which_model_a_request_means(server):
    server.refuses("/answer", {"inputs": "a"}, 400, *TASK_NAMES)
    server.refuses("/embed", {"inputs": "a", "model": "tagging"}, 422, "cannot embed", "Ask embedding")
    server.refuses("/models/other/embed", {"inputs": "a"}, 404, "'other'")
    server.refuses("/models/tagging/answer", {"inputs": "a", "model": "squad"}, 400, "Keep one")
    assert server("/models/SQUAD/info")["model_id"] == "squad"
    assert server("/models/classification/info")["model_type"]["classifier"]["id2label"].keys() == {"0", "1"}
    server.refuses("/embeds", {}, 404, "Did you mean /embed?")
    assert server.refuses("/embed", None, 405).headers["allow"] == "POST"


def test_the_names_of_models():
    write("lr=1/config.json", "")
    entries = ["org/name", "./runs/a/", "/home/me/b", "short=org/other", "lr=1"]
    assert list(named_sources(entries)) == ["org/name", "runs/a", "b", "short", "lr=1"]
    for wrong in ["/a/model", "/b/model"], ["."], ["name="]:
        with pytest.raises(InputError, match="NAME=MODEL"):
            named_sources(wrong)


def test_the_description_has_every_route(server):
    paths = server("/openapi.json")["paths"]
    assert all(paths[route.path][route.method.lower()]["summary"] for route in ROUTES)


@pytest.mark.slow
def test_pytorch_answers_too(models, loaded):
    with serving(f"--init-from {' '.join(TASK_NAMES)} --backend pytorch --dtype float", cwd=models) as server:
        assert server("/info")["runs_with"]["backend"] == "pytorch"
        with ThreadPoolExecutor(8) as clients:
            found = list(clients.map(lambda text: server("/embed", inputs=text, normalize=False)[0], TEXTS * 8))
        expected = briskbert.load(models / "embedding", dtype="float").embed(TEXTS * 8)
        np.testing.assert_allclose(found, expected, atol=1e-5)
        for task in TASK_NAMES:
            inputs = random_inputs(random.Random(2), loaded[task], 1)
            expected = briskbert.load(models / task, backend="pytorch", dtype="float").predict(inputs)
            assert server("/answer", model=task, inputs=inputs) == [{"id": "0"} | expected[0]]


def test_candidate_labels(server, loaded):
    labels = ["hot soup", "cold_day", "other"]
    expected = loaded["embedding"].classify(TEXTS, labels)
    assert server("/answer", inputs=TEXTS, candidate_labels=labels) == [
        {"id": str(at)} | each for at, each in enumerate(expected)
    ]
    found = server("/", inputs=TEXTS[1], parameters={"candidate_labels": labels, "multi_label": False})
    assert [(each["label"], each["score"]) for each in found] == list(expected[1]["labels"].items())
    server.refuses("/models/tagging", {"inputs": "a", "parameters": {"candidate_labels": labels}}, 422, "Ask embedding")
    server.refuses("/answer", {"inputs": ["a"] * 1000, "candidate_labels": list(map(str, range(1000)))}, 422, "larger")


def test_every_route_of_a_classifier_marks_an_unsure_answer(models):
    model = models / "classification"
    low, _, high = sorted(answer["probability"] for answer in briskbert.load(model).predict(TEXTS))
    expected = briskbert.load(model, answer_threshold=(low + high) / 2).predict(TEXTS)
    with serving(f"--init-from {model} --answer-threshold {(low + high) / 2}") as server:
        own = server("/answer", inputs=TEXTS)
        theirs = server("/predict", inputs=[[text] for text in TEXTS])
    unsure = [answer["unsure"] for answer in expected]
    assert [answer["unsure"] for answer in own] == ["unsure" in scores[0] for scores in theirs] == unsure
    assert any(unsure) and not all(unsure)
