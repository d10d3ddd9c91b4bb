"""Training and scoring a cross-encoder, against sentence-transformers and pytrec_eval."""

import itertools

import numpy as np
import pandas
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

import briskbert
from briskbert.data.tokenizer_classes import SPECIAL_TOKENS
from tests.searches import made_up_search, ranking_scores, split_of, trec_scores, write_folder
from tests.topics import WORDS, encoder

CORPUS, QUERIES, QRELS = made_up_search()
STILL = "--learning-rate 0 --no-dropout --training-steps 1 --dtype float --batch-size 500"
JUDGED = pandas.DataFrame(
    [(QUERIES[at], CORPUS[of], grade) for at, own in QRELS.items() for of, grade in own.items()],
    columns=["query", "passage", "score"],
)
YES_OR_NO = JUDGED.assign(label=np.where(JUDGED["score"] > 0, "yes", "no")).drop(columns="score")
TRIPLETS = pandas.DataFrame(
    [(QUERIES[at], *map(CORPUS.get, own)) for at, own in QRELS.items()],
    columns=["query", "positive_1", "positive_2", "negative"],
)


@pytest.fixture
def theirs():
    """As ms-marco's are published: with one output, and no activation."""
    torch.manual_seed(0)
    tokenizer = transformers.BertTokenizer({token: at for at, token in enumerate([*SPECIAL_TOKENS, *WORDS])})
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.4, num_labels=1, **sizes)
    config.sbert_ce_default_activation_function = "torch.nn.modules.linear.Identity"
    for part in tokenizer, transformers.BertForSequenceClassification(config):
        part.save_pretrained("start")
    write_folder("data", CORPUS, QUERIES, QRELS)
    return CrossEncoder("start", device="cpu").eval()


def logits_of(model, query, documents):
    return dict(zip(documents, model.predict([(QUERIES[query], CORPUS[of]) for of in documents]).tolist(), strict=True))


@pytest.mark.parametrize(
    ("table", "task"), [(YES_OR_NO, ""), (TRIPLETS, ""), (JUDGED, "--task reranking")], ids=["labels", "rows", "grades"]
)
def test_the_loss_and_the_order_of_a_tables_own_passages(cli, theirs, table, task):
    table.to_csv("a.csv", index=False)
    grades = JUDGED["score"] if table is JUDGED else (JUDGED["score"] > 0) * 2
    run = cli(f"{task} --init-from start --input-files a.csv --validation-files a.csv {STILL}")
    loss = BinaryCrossEntropyLoss(theirs)([list(JUDGED["query"]), list(JUDGED["passage"])], torch.tensor(grades / 2))
    loss.backward()
    norm = torch.cat([each.grad.flatten() for each in theirs.parameters()]).norm()
    assert (run.losses[0], run.metrics[0]["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    qrels = {at: {of: grade if table is JUDGED else min(1, grade) for of, grade in QRELS[at].items()} for at in QRELS}
    expected = trec_scores(qrels, {at: logits_of(theirs, at, own) for at, own in qrels.items()})
    scored = cli(f"{task} --init-from start --no-training --validation-files a.csv --dtype float")
    for scores in run.scores, scored.scores, run.json("summary.json")["scores_before"]:
        assert ranking_scores(scores) == pytest.approx(expected) and scores["loss"] == pytest.approx(loss.item(), 1e-4)


def test_graded_pairs_without_a_task_stay_a_regression(cli, theirs):
    JUDGED.to_csv("a.csv", index=False)
    run = cli(f"--init-from start --input-files a.csv --text-columns query passage {STILL}")
    assert run.json("config.json")["task"] == "REGRESSION"


def test_a_first_stages_candidates_are_reranked(cli, theirs, tmp_path):
    first, judged = SentenceTransformer(str(encoder(tmp_path / "first"))), split_of(QRELS, "test")
    table = first.similarity(first.encode([QUERIES[at] for at in judged]), first.encode(list(CORPUS.values())))
    found = {at: dict(zip(CORPUS, row, strict=True)) for at, row in zip(judged, table.tolist(), strict=True)}
    best = {at: logits_of(theirs, at, sorted(row, key=row.get)[-7:]) for at, row in found.items()}
    reranked = {at: found[at] | {of: 100 + logit for of, logit in best[at].items()} for at in found}
    command = "--init-from start --no-training --validation-files data --dtype float --candidates 7"
    scores = cli(f"{command} --first-stage first").scores
    assert ranking_scores(scores) == pytest.approx(trec_scores(judged, reranked))
    assert scores["first_stage"] == pytest.approx(trec_scores(judged, found))
    by_words = cli(command).scores
    assert by_words["recall_at_100"] == by_words["bm25"]["recall_at_100"] and by_words["bm25"] == scores["bm25"]
    cli.refuses(f"{command} --first-stage start", "no embedding model")


def test_it_mines_learns_and_opens_as_a_cross_encoder(cli, theirs):
    files = "--input-files data --validation-files data/qrels/train.tsv --dtype float"
    run = cli(f"--init-from start {files} --epochs 12 --learning-rate 1e-2 --batch-size 48 --candidates 5")
    asked = [at for at in split_of(QRELS, "train") for _ in "ab"]
    for at, ids in zip(asked, run.json("negatives.json")["negatives"], strict=True):
        assert len(set(ids)) == 5 and not any(QRELS[at].get(of) for of in ids)
        assert all(set(CORPUS[of].split()) & set(QUERIES[at].split()) for of in ids[:4])
    assert run.scores["loss"] < run.json("summary.json")["scores_before"]["loss"]
    passages, saved = list(CORPUS.values())[:9], CrossEncoder(str(run.folder / "model"), device="cpu")
    assert isinstance(saved.activation_fn, torch.nn.Identity) and saved.max_seq_length == 512
    cli(f"convert --init-from {run.folder} --output a.onnx")
    for source in run.folder, "a.onnx":
        ranked = briskbert.load(source, dtype="float").rank("ba lb", passages)
        assert {each["index"]: each["score"] for each in ranked} == pytest.approx(
            {each["corpus_id"]: each["score"] for each in saved.rank("ba lb", passages)}, abs=1e-4
        )
    cli.refuses(f"--init-from start {files} --mine-negatives 0", "passages that do not match")
    JUDGED.to_csv("a.csv", index=False)
    cli.refuses("--task reranking --init-from start --input-files a.csv --mine-negatives 2", "graded scores")
    cli.refuses(f"compare {run.folder} start --input-files a.csv", "--no-training")


def test_a_new_reranker_gives_probabilities(cli, models):
    folder, pair = models / "reranking/model", ("who", "the soup")
    (answer,) = briskbert.load(folder, dtype="float").predict([pair])
    assert answer["value"] == pytest.approx(CrossEncoder(str(folder)).predict(pair), abs=1e-5)
    (piped,) = transformers.pipeline("text-classification", str(folder))([{"text": pair[0], "text_pair": pair[1]}])
    assert answer["value"] == pytest.approx(piped["score"], abs=1e-5) and 0.2 < piped["score"] < 0.8


def test_a_long_passage_has_its_best_windows_score(theirs):
    """Windows of 8 words, which begin 6 apart, cover these 20."""
    for seed in itertools.count():  # until the first window is not the best
        words = np.random.default_rng(seed).choice(WORDS, 20).tolist()
        if (windows := theirs.predict([("ba", " ".join(words[at : at + 8])) for at in (0, 6, 12)])).argmax():
            break
    for way, expected in (None, {"score": windows.max()}), ("cut", {"score": windows[0], "truncated": True}):
        model = briskbert.load("start", dtype="float", sequence_length=12, long_texts=way)
        assert model.rank("ba", [" ".join(words)]) == [pytest.approx({"index": 0} | expected, abs=1e-4)]
