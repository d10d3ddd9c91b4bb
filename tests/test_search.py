"""Scores over a corpus against pytrec_eval, the folders that hold one, mined negatives and the loss beside them."""

import gzip
import json
import math
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses

import briskbert
from briskbert.backends.pytorch import hardware
from briskbert.config.resolve import make_options
from briskbert.data.cache import Cache
from briskbert.data.retrieval import exact_search
from briskbert.data.retrieval.bm25 import Bm25
from briskbert.data.retrieval.collection import Collection, Corpus, Query
from briskbert.spec.heads import SIMILARITIES
from briskbert.tasks.ranking_scores import mean_interval, mean_scores
from briskbert.training.settings import task_of
from tests.helpers import SAMPLES, TASK_NAMES, in_new_process, write
from tests.searches import made_up_search, ranking_scores, split_of, trec_scores, write_folder
from tests.topics import encoder

CORPUS, QUERIES, QRELS = made_up_search()
SCORE = "--init-from start --no-training --dtype float --validation-files"
TRAIN = "--task embedding --init-from start --dtype float --input-files"
STILL = "--learning-rate 0 --no-dropout --training-steps 1"


@pytest.fixture
def theirs(tmp_path):
    write_folder("data", CORPUS, QUERIES, QRELS)
    return SentenceTransformer(str(encoder(tmp_path / "start")), device="cpu").eval()


def table_of(model, queries, **settings):
    """By the ids of the query and of the document."""
    asked = model.encode_query([QUERIES[at] for at in queries], **settings)
    rows = model.similarity(asked, model.encode_document(list(CORPUS.values()), **settings)).tolist()
    return {at: dict(zip(CORPUS, row, strict=True)) for at, row in zip(queries, rows, strict=True)}


def expected_scores(model, **settings):
    judged = split_of(QRELS, "test")
    return pytest.approx(trec_scores(judged, table_of(model, judged, **settings)))


@pytest.mark.parametrize("seed", range(12))
def test_exact_search_scores_as_trec_eval_does(monkeypatch, seed):
    """Small whole numbers make many ties. Some relevant documents are not in the corpus, and most are unjudged."""
    rng, similarity = np.random.default_rng(seed), SIMILARITIES[1 + seed % 3]
    monkeypatch.setattr(exact_search, "_DOCUMENTS_AT_ONCE", int(rng.integers(1, 90)))
    monkeypatch.setattr(exact_search, "_CELLS_AT_ONCE", 300)
    count = int(rng.integers(5, 260))
    ids, starts = list(map(str, rng.permutation(count + 20))), np.cumsum([0, *rng.integers(1, 2 + seed % 2, count)])
    queries, pieces = (rng.integers(-2, 3, (rows, 3)).astype(np.float32) for rows in (9, starts[-1]))
    grades = [{int(at): int(rng.integers(4)) for at in rng.integers(count + 20, size=1 + 4 * row)} for row in range(9)]
    corpus = Corpus(ids[:count], [], "")
    search = exact_search.ExactSearch(similarity, queries, corpus, 100, starts)
    for block in np.split(pieces, np.sort(rng.integers(len(pieces), size=5))):
        search.add(block)
    ours = mean_scores(Collection(corpus, [Query("", "", each) for each in grades]), search.rankings())

    def score(query, own):
        order = {"euclidean": 2, "manhattan": 1}.get(similarity)
        return float((-np.linalg.norm(own - query, order, axis=1) if order else own @ query).max())

    documents = dict(zip(ids, np.split(pieces, starts[1:-1]), strict=False))
    run = {str(at): {name: score(query, own) for name, own in documents.items()} for at, query in enumerate(queries)}
    qrels = {str(at): {ids[place]: grade for place, grade in each.items()} for at, each in enumerate(grades)}
    assert ours == pytest.approx(trec_scores(qrels, run), abs=1e-12)


def test_a_folder_is_scored_beside_bm25(cli, theirs):
    run = cli(f"{SCORE} data")
    assert ranking_scores(run.scores) == expected_scores(theirs)
    assert (run.scores["examples"], run.scores["documents"]) == (12, 130)
    assert f"{run.scores['bm25']['ndcg_at_10']:.4f}" in run.log.partition("BM25")[2].splitlines()[0]
    worst = pandas.read_csv(run.folder / "worst_queries.csv")
    assert worst["ndcg_at_10"].is_monotonic_increasing and list(worst["query"]) == [QUERIES[at] for at in worst["id"]]
    table = table_of(theirs, worst["id"])
    assert list(worst["first_id"]) == [max(table[at], key=table[at].get) for at in worst["id"]]
    assert ranking_scores(cli(f"{SCORE} data --dimensions 5").scores) == expected_scores(theirs, truncate_dim=5)


def test_bm25_follows_its_formula(tmp_path):
    rng, words = np.random.default_rng(0), [f"w{number}" for number in range(30)]
    texts = [" ".join(rng.choice(words, rng.integers(3, 30))) for _ in range(60)] + ["东京的天气", "He was running."]
    queries = [Query("", text) for text in ("w1 W2, w3?", "w7 (w20) AND w9:", "天气", "the runs", "?!")]
    corpus = Corpus(list(map(str, range(62))), texts, "digest")
    *found, chinese, stemmed, none = Bm25(Cache(tmp_path)).search(Collection(corpus, queries), 10)
    assert (chinese.tolist(), stemmed.tolist(), none.tolist()) == ([60], [61], [])
    counts = [Counter(text.split()) for text in texts[:60]]
    mean = (sum(each.total() for each in counts) + 5 + 2) / 62

    def term(word, own):
        having = sum(word in each for each in counts)
        rarity = math.log(1 + (62 - having + 0.5) / (having + 0.5))
        return rarity * own[word] / (own[word] + 1.2 * (0.25 + 0.75 * own.total() / mean))

    for asked, ranking in zip(["w1 w2 w3", "w7 w20 w9"], found, strict=True):
        scores = np.array([sum(term(word, own) for word in asked.split()) for own in counts])
        assert scores[ranking] == pytest.approx(np.sort(scores)[::-1][:10])


def _with_other_qrels(name, text):
    Path("data/qrels/test.tsv").unlink()
    write(f"data/qrels/{name}", text)


def _as_parquet():
    pandas.DataFrame({"id": list(CORPUS), "Text": list(CORPUS.values())}).to_parquet("data/corpus.parquet")
    Path("data/corpus.jsonl").unlink()
    write("data/Queries.JSONL.gz", gzip.compress(Path("data/queries.jsonl").read_bytes()))
    Path("data/queries.jsonl").unlink()


def _in_shards():
    lines = Path("data/corpus.jsonl").read_text().splitlines(keepends=True)
    Path("data/corpus.jsonl").unlink()
    for number in range(2):
        write(f"data/corpus/part-{number}.jsonl", "".join(lines[number::2]))


JUDGED = [(at, of, grade) for at, own in split_of(QRELS, "test").items() for of, grade in own.items()]
FRAME = pandas.DataFrame(JUDGED, columns=["query-id", "corpus-id", "score"])
FORMS = {
    "no header": lambda: _with_other_qrels("test.tsv", FRAME.to_csv(sep="\t", index=False, header=False)),
    "TREC": lambda: _with_other_qrels("test.txt", "".join(f"{at} 0 {of} {grade}\n" for at, of, grade in JUDGED)),
    "a sheet's": lambda: _with_other_qrels(
        "Dev.CSV", "\ufeffJudged;;\r\n" + FRAME.iloc[:, ::-1].rename(columns=str.title).to_csv(sep=";", index=False)
    ),
    "repeats": lambda: _with_other_qrels("test.jsonl", FRAME.to_json(orient="records", lines=True) * 2 + "\n"),
    "Parquet": _as_parquet,
    "shards": _in_shards,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_folder_as_people_save_it(cli, theirs, form):
    FORMS[form]()
    assert ranking_scores(cli(f"{SCORE} data").scores) == expected_scores(theirs)


def test_folders_that_cannot_be_scored(cli, theirs):
    header, qrels = "query-id\tcorpus-id\tscore\n", "data/qrels/test.tsv"
    for text, words in {
        "d1\tq1\t1\n": ("line 2", "queries.jsonl", "'d1'"),
        "q1\tx\t1\n": ("line 2", "lacks 1 of the 1", "'x'"),
        "q1\td1\t1\nq1\td1\t2\n": ("line 3", "another score"),
        "q1\td1\t1\nq3\td3\t\n": ("line 3", "a number"),
        "q1\td1\t0\n": ("no document is relevant",),
    }.items():
        write(qrels, header + text)
        cli.refuses(f"{SCORE} data", qrels, *words)
    write(qrels, header + "q1\td1\t1\n")
    cli.refuses(f"{SCORE} data {write('a.csv', 'query,positive')}", "no other data")
    write("data/corpus.jsonl", '{"_id": "d1", "text": "ba"}\n{"_id": "d1", "text": "bb"}\n')
    cli.refuses(f"{SCORE} data", "corpus.jsonl, line 2", "'d1'")
    Path(qrels).unlink()
    cli.refuses(f"{SCORE} data", "train.tsv", "test.tsv")
    cli.refuses("--input-files data", "--task embedding")


def test_a_document_counts_as_the_query_only_with_its_id_and_its_text(cli, theirs):
    """BEIR goes by the id alone, which would drop every right answer where both sides are numbered alike."""
    corpus = {"0": "ba bb bc", "1": "la lb lc", "2": "la lb lc ld", "3": "pa pb pc"}
    write_folder("own", corpus, {"x": "ba", "1": "la lb lc", "y": "ba", "3": "pa pb"}, QRELS)
    write("own/qrels/test.tsv", "query-id\tcorpus-id\tscore\n1\t2\t1\n3\t3\t1\n")
    assert cli(f"{SCORE} own").scores["ndcg_at_10"] == 1


def test_the_passages_of_plain_pairs_are_the_corpus(cli, theirs):
    judged = {at: {of: 1 for of, grade in own.items() if grade} for at, own in QRELS.items()}
    rows = [(QUERIES[at], CORPUS[of]) for at, own in judged.items() for of in own]
    rows += [(query.upper(), f" {passage.title()}") for query, passage in rows[:5]]
    pandas.DataFrame(rows, columns=["query", "passage"]).to_csv("a.csv", index=False)
    used = {of for own in judged.values() for of in own}
    run = {at: {of: row[of] for of in used} for at, row in table_of(theirs, judged).items()}
    scores = cli(f"{SCORE} a.csv").scores
    assert ranking_scores(scores) == pytest.approx(trec_scores(judged, run)) and scores["documents"] == len(used)


def test_held_out_queries_search_the_whole_corpus(cli, theirs):
    run = cli(f"{TRAIN} data {STILL} --validation-split 0.3")
    held = {at: QRELS[at] for at in pandas.read_csv(run.folder / "worst_queries.csv")["id"]}
    assert (run.scores["queries"], run.scores["documents"]) == (len(held), 130) and len(held) in (3, 4)
    assert ranking_scores(run.scores) == pytest.approx(trec_scores(held, table_of(theirs, held)))


def test_an_interval_covers_the_mean_and_is_never_empty():
    rng = np.random.default_rng(0)
    intervals = [mean_interval(rng.choice([0, 0.5, 1], 30, p=[0.2, 0.1, 0.7])) for _ in range(300)]
    assert np.mean([low <= 0.75 <= high for low, high in intervals]) > 0.92 and mean_interval(np.ones(4))[0] < 0.6


SHARED = [("ba", "bb bc"), ("bd", "BB  bc"), ("ba", "be"), ("bf", "be"), ("la", "lb"), ("lb", "lc"), ("pa", "ba")]


@pytest.mark.parametrize(
    "cut", ["", "--micro-batch-tokens 9", pytest.param("--batch-size 4 --replication-factor 2", marks=pytest.mark.slow)]
)
def test_no_text_that_matches_a_query_counts_against_it(cli, theirs, cut):
    write("a.csv", "query,positive\n" + "".join(f"{query},{positive}\n" for query, positive in SHARED))
    rows = [[" ".join(text.lower().split()) for text in row] for row in SHARED]
    terms = []
    for query, positive in rows:
        wrong = [text for _, text in rows if text != query and [query, text] not in rows and [text, query] not in rows]
        scores = 20 * theirs.similarity(theirs.encode([query]), theirs.encode([positive, *wrong]))[0]
        terms.append(-scores.log_softmax(0)[0].item())
    (in_new_process if "replication" in cut else cli)(f"{TRAIN} a.csv {STILL} {cut} --run-dir run")
    assert json.loads(Path("run/metrics.jsonl").read_text())["loss"] == pytest.approx(np.mean(terms), rel=1e-4)


def test_kept_activations_change_no_bit(cli, theirs, monkeypatch):
    monkeypatch.setattr(hardware, "choose_micro_batch_tokens", lambda *_: 40)
    weights = set()
    for tokens in 0, 90, 10**6:
        monkeypatch.setattr(hardware, "choose_kept_tokens", lambda *_, tokens=tokens: tokens)
        weights.add(cli(f"{TRAIN} data --batch-size 12 --training-steps 3 --learning-rate 1e-3").weights)
    assert len(weights) == 1 and Path("start/model.safetensors").read_bytes() not in weights


def test_short_vectors_are_trained_as_in_sentence_transformers(cli, theirs):
    pairs = [(QUERIES[f"q{at}"], CORPUS[f"d{at}"]) for at in range(12)]
    pandas.DataFrame(pairs, columns=["query", "positive"]).to_csv("a.csv", index=False)
    run = cli(f"{TRAIN} a.csv {STILL} --matryoshka-dimensions 4 16 --validation-files data")
    loss = losses.MatryoshkaLoss(theirs, losses.MultipleNegativesRankingLoss(theirs), [32, 16, 4])
    value = loss([theirs.preprocess(list(column)) for column in zip(*pairs, strict=True)], None)
    value.backward()
    norm = torch.cat([each.grad.flatten() for each in theirs.parameters() if each.grad is not None]).norm()
    assert (run.losses[0], run.metrics[0]["grad_norm"]) == pytest.approx((value.item() / 3, norm.item() / 3), rel=1e-3)
    assert run.scores["dimensions"]["4"] == expected_scores(theirs, truncate_dim=4)
    cli.refuses(f"{TRAIN} a.csv --matryoshka-dimensions 64", "--matryoshka-dimensions 64", "32")


def test_mined_negatives_are_the_best_below_the_ceiling(cli, theirs):
    run = cli(f"{TRAIN} data --mine-negatives 3 {STILL} --validation-files data")
    expected = []
    for at, row in table_of(theirs, split_of(QRELS, "train")).items():
        lowest = min(row[of] for of, grade in QRELS[at].items() if grade)
        below = sorted((of for of in row if row[of] < lowest - 0.05 * abs(lowest)), key=row.get, reverse=True)[:6]
        expected += [[below[(start + n) % len(below)] for n in range(min(3, len(below)))] for start in (0, 3)]
    assert run.json("negatives.json")["negatives"] == expected
    assert run.metrics[0]["tokens"] == 24 * (5 + 9) + 9 * sum(map(len, expected))
    assert ranking_scores(run.json("summary.json")["scores_before"]) == expected_scores(theirs)
    again = cli(f"{TRAIN} data --mine-negatives 3 --mining-ceiling 9 {STILL}")
    assert "The retriever answers" in run.log and "The retriever answers" not in again.log
    asked = [at for at in split_of(QRELS, "train") for _ in "ab"]
    harder = zip(asked, again.json("negatives.json")["negatives"], strict=True)
    assert not any(QRELS[at].get(of) for at, ids in harder for of in ids) and again.losses > run.losses
    cli.refuses("--task embedding --input-files data --mine-negatives 2", "--init-from")


def test_a_resumed_run_has_its_negatives_and_its_first_scores(cli, theirs):
    flags = "--dtype float --input-files data --validation-files data --mine-negatives 2 --batch-size 8"
    flags += " --task embedding --learning-rate 3e-3 --lr-schedule constant --lr-warmup 0"
    whole = cli(f"{flags} --init-from start --training-steps 4")
    cli(f"{flags} --init-from start --training-steps 2 --run-dir parts")
    for folder in "start", "cache":
        shutil.rmtree(folder)
    resumed = cli(f"{flags} --training-steps 4 --run-dir parts --resume")
    assert resumed.losses == whole.losses and "Mining" not in resumed.log
    assert resumed.json("summary.json")["scores_before"] == whole.json("summary.json")["scores_before"]
    cli.refuses(f"{flags} --training-steps 5 --run-dir parts --resume --mine-negatives 3", "--mine-negatives was 2")


def test_prompts_are_used_everywhere_and_saved(cli, theirs):
    prompts = "--query-prompt 'login ' --document-prompt 'parcel billing '"
    run = cli(f"{TRAIN} data --validation-files data {STILL} {prompts}")
    saved = SentenceTransformer(str(run.folder / "model"), device="cpu")
    assert saved.prompts == {"query": "login ", "document": "parcel billing "}
    for scores in run.scores, cli(f"{SCORE} data {prompts}").scores, run.json("summary.json")["scores_before"]:
        assert ranking_scores(scores) == expected_scores(saved) and ranking_scores(scores) != expected_scores(theirs)
    edited = {at: f"login {text}" for at, text in QUERIES.items()}
    write_folder("edited", {at: f"parcel billing {text}" for at, text in CORPUS.items()}, edited, QRELS)
    assert run.losses == cli(f"{TRAIN} edited {STILL}").losses
    expected = sorted(table_of(saved, ["q0"])["q0"].values(), reverse=True)[:3]
    given = briskbert.load("start", dtype="float", query_prompt="login ", document_prompt="parcel billing ")
    for model in given, briskbert.load(run.folder, dtype="float"):
        ranked = model.rank(QUERIES["q0"], CORPUS.values(), top=3)
        assert [each["score"] for each in ranked] == pytest.approx(expected, abs=1e-5)
    (line,) = cli("predict --init-from start --dtype float --query-prompt 'login ' ba").lines
    assert line["embedding"] == pytest.approx(theirs.encode("login ba"), abs=1e-5)
    cli.refuses(f"predict --init-from start {prompts} ba", "--prompt-name")
    assert "get neither" in cli(f"predict --init-from {run.folder} ba").log
    for ask in given.embed, given.predict:
        with pytest.raises(briskbert.InputError, match="prompt_name"):
            ask(["ba"])


def test_a_corpus_gets_the_vectors_that_were_scored(cli, theirs):
    cli("predict --init-from start --dtype float --input-files data/corpus.jsonl --output a.npy")
    np.testing.assert_allclose(np.load("a.npy"), theirs.encode(list(CORPUS.values())), atol=1e-5)
    ranked = briskbert.load("start").rank("ba", [" ", "ba bb"])
    assert ranked[1] == {"index": 0, "score": 0}


def test_a_run_says_whether_it_helped(cli, theirs):
    flags = "data --validation-files data/qrels/train.tsv --batch-size 12"
    helped = cli(f"{TRAIN} {flags} --epochs 15 --learning-rate 1e-2")
    summary = helped.json("summary.json")
    gain = summary["scores"]["ndcg_at_10"] - summary["scores_before"]["ndcg_at_10"]
    assert "Training helped" in helped.log and summary["ndcg_gain"]["mean"] == pytest.approx(gain) and gain > 0.1
    harmed = cli(f"{TRAIN} {flags} --epochs 2 --learning-rate 30")
    assert "WARNING Training made the model worse on the validation data: ndcg_at_10 went from" in harmed.log


@pytest.mark.parametrize("task", TASK_NAMES)
def test_a_model_that_can_do_its_task_is_scored_first(cli, pretrained, models, task):
    flags = f"--task {task} --max-examples 8 --sequence-length 48 --dtype float --backend pytorch"
    summary = cli(f"{flags} --init-from {models / task} --training-steps 1").json("summary.json")
    sample = SAMPLES / task_of(make_options(task=task)).samples[1]
    scored = cli(f"{flags} --init-from {models / task} --no-training --validation-files {sample}")
    numbers = {name: score for name, score in scored.scores.items() if isinstance(score, float)}
    assert numbers and {name: summary["scores_before"][name] for name in numbers} == pytest.approx(numbers, abs=1e-5)
    if task not in ("pretraining", "embedding"):
        fresh = cli(f"{flags} --init-from {pretrained} --training-steps 1 --head-start random")
        assert "scores_before" not in fresh.json("summary.json")
