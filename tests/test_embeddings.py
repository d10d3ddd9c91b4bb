"""Embeddings against sentence-transformers, on tiny random models."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pytest
import torch
from scipy import stats
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

import briskbert
from briskbert.checkpoint.detect import open_checkpoint
from briskbert.checkpoint.names import to_transformers
from briskbert.families import FAMILIES
from briskbert.model.weights import as_tensors
from briskbert.spec.heads import CLASSIFIER, MASKED_LM, POOLINGS, REGRESSOR
from tests.helpers import SAMPLES, in_new_process, write
from tests.test_families import TEXT, publish

TRIPLETS = pandas.read_csv(SAMPLES / "triplets/train.tsv", sep="\t")
SCORED = TRIPLETS.iloc[:, :2].set_axis(["sentence1", "sentence2"], axis=1).assign(score=np.arange(16) % 5 * 1.5)
TABLES = {"triplets": TRIPLETS, "pairs": TRIPLETS.iloc[:, :2], "scored": SCORED}
TEXTS = [TEXT, "a", TEXT * 9, " The river "]
CONSTANT = "--lr-schedule constant --lr-warmup 0 --dtype float"
SGD = f"--optimizer sgd --learning-rate 1 --momentum 0 --weight-decay 0 --max-grad-norm 0 --no-dropout {CONSTANT}"


def published(family="bert", pooling="mean", dense=False, **settings):
    publish(family, MASKED_LM, with_tokenizer=True)
    parts = [modules.Transformer("model", max_seq_length=40), modules.Pooling(36, pooling)]
    if dense:
        width = parts[1].get_embedding_dimension()
        parts += [modules.Dense(width, 50), modules.Dense(50, 20, False, torch.nn.Identity()), modules.Normalize()]
    model = SentenceTransformer(modules=parts, device="cpu", **settings)
    model.save("theirs", create_model_card=False)
    return model.eval()


def assert_same_everywhere(cli, theirs):
    expected = theirs.encode(TEXTS)
    cli("convert --init-from theirs --output a.onnx")
    cli("convert --init-from a.onnx --output back --sequence-length 40")
    for source, backend in ("theirs", "engine"), ("theirs", "pytorch"), ("back", "engine"):
        vectors = briskbert.load(source, dtype="FLOAT", backend=backend).embed(TEXTS)
        assert vectors.dtype == np.float32
        np.testing.assert_allclose(vectors, expected, atol=1e-4)
    np.testing.assert_allclose(SentenceTransformer("back").encode(TEXTS), expected, atol=1e-5)
    rounded = briskbert.load("theirs", dtype="INT8").embed(TEXTS)
    assert 0 < np.linalg.norm(rounded - expected) < 0.1 * np.linalg.norm(expected)
    graph, inputs = (
        onnxruntime.InferenceSession("a.onnx"),
        theirs.preprocess(TEXTS, prompt=theirs.prompts.get(theirs.default_prompt_name)),
    )
    (served,) = graph.run(["sentence_embedding"], {each.name: inputs[each.name].numpy() for each in graph.get_inputs()})
    np.testing.assert_allclose(served, expected, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(cli, family):
    assert_same_everywhere(cli, published(family))


@pytest.mark.parametrize("pooling", [*POOLINGS, ("cls", "mean"), ("mean", "max")], ids=str)
def test_each_pooling_with_dense_layers(cli, pooling):
    assert_same_everywhere(cli, published(pooling=pooling, dense=pooling != "weightedmean"))


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_prompts_and_ranking(cli, similarity):
    prompts = {"query": "the question ", "document": "the text ", "other": "so "}
    theirs = published(prompts=prompts, default_prompt_name="other", similarity_fn_name=similarity)
    assert_same_everywhere(cli, theirs)
    model = briskbert.load("back", dtype="FLOAT")
    for choice in {"prompt_name": "query"}, {"prompt": "a river "}, {"prompt": ""}:
        np.testing.assert_allclose(model.embed(TEXTS, **choice), theirs.encode(TEXTS, **choice), atol=1e-4)
    scores = theirs.similarity(theirs.encode_query(["cold"]), theirs.encode_document(TEXTS))[0]
    expected = [
        {"index": at, "score": pytest.approx(float(scores[at]), abs=1e-3)}
        | ({"truncated": True} if TEXTS[at] == TEXT * 9 else {})
        for at in scores.argsort(descending=True).tolist()
    ]
    assert briskbert.load("back", dtype="FLOAT", long_texts="cut").rank("cold", TEXTS) == expected
    assert model.rank("cold", []) == []
    cli.refuses("predict --init-from back --prompt-name nope a", "'nope'", "query")


@pytest.mark.parametrize("head", [REGRESSOR, CLASSIFIER], ids=str)
def test_a_cross_encoder_ranks(head):
    publish("bert", head, with_tokenizer=True, num_labels=1 + (head is CLASSIFIER))
    from transformers import pipeline

    theirs = pipeline("text-classification", "model", top_k=None)
    passages = list(TRIPLETS["negative"])
    answers = theirs([{"text": "cold", "text_pair": passage} for passage in passages])
    scores = [max(answer, key=lambda entry: entry["label"])["score"] for answer in answers]
    ranked = briskbert.load("model", dtype="FLOAT").rank("cold", passages)
    assert [entry["score"] for entry in ranked] == pytest.approx(sorted(scores, reverse=True), abs=1e-4)
    assert [scores[entry["index"]] for entry in ranked] == pytest.approx(sorted(scores, reverse=True), abs=1e-4)


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("cut", ["", "--micro-batch-tokens 150"], ids=["whole", "cut"])
def test_the_loss_and_every_gradient(cli, kind, cut):
    theirs, table = published(dense=True), TABLES[kind]
    table.to_csv("a.csv", index=False)
    run = cli(f"--task embedding --init-from theirs --input-files a.csv --training-steps 1 {SGD} {cut}")
    loss = (losses.CoSENTLoss if kind == "scored" else losses.MultipleNegativesRankingLoss)(theirs)
    features = [theirs.preprocess(list(table[name])) for name in table if name != "score"]
    value = loss(features, torch.tensor(list(SCORED["score"])))
    value.backward()
    assert run.losses == pytest.approx([value.item()], rel=1e-4)
    before, after = (open_checkpoint(str(folder)) for folder in ("theirs", run.folder))
    ours = {name: before.weights[name] - tensor for name, tensor in after.weights.items()}
    expected = {f"bert.{name}": parameter.grad for name, parameter in theirs[0].auto_model.named_parameters()}
    encoder = to_transformers(after.family, ours)
    torch.testing.assert_close(as_tensors(encoder), {name: expected[name] for name in encoder}, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(
        as_tensors(ours)["embedder.0.weight"], theirs[2].linear.weight.grad, atol=1e-4, rtol=1e-3
    )
    np.testing.assert_allclose(
        SentenceTransformer(str(run.folder / "model")).encode(TEXTS),
        briskbert.load(run.folder, dtype="FLOAT").embed(TEXTS),
        atol=1e-4,
    )


def ragged_rows():
    """Each row has 1 or 2 positives, and from 0 to 3 negatives."""
    anchors, good, bad = (list(TRIPLETS[name]) for name in TRIPLETS)
    rows = [
        {"query": anchors[n], "pos": [good[n], good[-n]][: 1 + n % 2], "neg": bad[n : n + n % 4]} for n in range(1, 7)
    ]
    return rows, write("lists.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_lists_of_any_length_by_the_models_own_similarity(cli, similarity):
    theirs, (rows, path) = published(similarity_fn_name=similarity), ragged_rows()

    def compared(anchor, texts):
        ours, others = (theirs(theirs.preprocess(each))["sentence_embedding"] for each in ([anchor], texts))
        return theirs.similarity(ours, others)[0]

    terms, right = [], []
    for row in rows:
        wrong = row["neg"] + [text for other in rows if other is not row for text in other["pos"] + other["neg"]]
        scale = 20 if similarity == "cosine" else 1
        picks = [-(scale * compared(row["query"], [text, *wrong])).log_softmax(0)[0] for text in row["pos"]]
        terms.append(torch.stack(picks).mean())
        rivals = row["pos"] + (row["neg"] or [text for other in rows for text in other["pos"]])
        right.append(rivals[compared(row["query"], rivals).argmax()] in row["pos"])
    loss = torch.stack(terms).mean()
    loss.backward()
    expected = {f"bert.{name}": parameter.grad for name, parameter in theirs[0].auto_model.named_parameters()}
    for cut in "", "--micro-batch-tokens 45":
        run = cli(f"--task embedding --init-from theirs --input-files {path} --training-steps 1 {SGD} {cut}")
        assert run.losses == pytest.approx([loss.item()], rel=1e-4)
        before, after = (open_checkpoint(str(folder)) for folder in ("theirs", run.folder))
        ours = to_transformers(after.family, {name: before.weights[name] - t for name, t in after.weights.items()})
        torch.testing.assert_close(as_tensors(ours), {name: expected[name] for name in ours}, atol=2e-4, rtol=1e-3)
    scores = cli(f"--init-from theirs --no-training --input-files {path} --dtype float").scores
    assert scores["accuracy"] == pytest.approx(np.mean(right))

    SCORED.to_csv("a.csv", index=False)
    first, second = (theirs.encode(list(SCORED[name])) for name in ("sentence1", "sentence2"))
    pairwise = theirs.similarity_pairwise(first, second)
    scores = cli("--init-from theirs --no-training --input-files a.csv --dtype float").scores
    assert scores["pearson"] == pytest.approx(stats.pearsonr(pairwise, SCORED["score"]).statistic, abs=1e-4)
    cosent = losses.CoSENTLoss(theirs, scale, theirs.similarity_pairwise)
    value = cosent(
        [theirs.preprocess(list(SCORED[name])) for name in SCORED.columns[:2]], torch.tensor(SCORED["score"])
    )
    run = cli(f"--task embedding --init-from theirs --input-files a.csv --training-steps 1 {SGD}")
    assert run.losses == pytest.approx([value.item()], rel=1e-4)


@pytest.mark.parametrize(
    "layout",
    [
        "--micro-batch-tokens 60",
        "--batch-size 1 --gradient-accumulation-factor 5 --micro-batch-tokens 200 --recompute",
        pytest.param(
            "--batch-size 1 --replication-factor 5", marks=pytest.mark.slow
        ),  # the last update has one example
        pytest.param("--pipeline-stages 2", marks=pytest.mark.slow),
    ],
)
def test_negatives_span_the_update_in_any_layout(cli, pretrained, layout):
    command = f"--task embedding --init-from {pretrained} --training-steps 6 --batch-size 5 {CONSTANT}"
    command += f" --input-files {ragged_rows()[1]} --validation-files lists.jsonl"
    whole = cli(command)
    (in_new_process if "-factor 5 -" not in layout and "60" not in layout else cli)(f"{command} {layout} --run-dir cut")
    cut = dataclasses.replace(whole, folder=Path("cut"))
    assert cut.losses == pytest.approx(whole.losses, rel=1e-3, abs=1e-5)
    assert [step["grad_norm"] for step in cut.metrics] == pytest.approx(
        [step["grad_norm"] for step in whole.metrics], rel=1e-2
    )
    assert cut.scores == whole.scores


@pytest.mark.parametrize("kind", TABLES)
def test_scores(cli, kind):
    theirs, table = published(), TABLES[kind]
    table.to_csv("a.csv", index=False)
    scores = cli("--init-from theirs --no-training --input-files a.csv --dtype float").scores
    anchors, *others = (theirs.encode(list(TRIPLETS[name]), normalize_embeddings=True) for name in TRIPLETS)
    positive, negative = ((anchors * other).sum(1) for other in others)
    name, expected = {
        "triplets": ("accuracy", np.mean(positive > negative)),
        "pairs": ("recall_at_1", np.mean((anchors @ others[0].T).argmax(1) == np.arange(16))),
        "scored": ("spearman", stats.spearmanr(positive, SCORED["score"]).statistic),
    }[kind]
    assert (scores["examples"], scores[name]) == (16, pytest.approx(expected))
    trained = cli(
        f"--init-from theirs --input-files {SAMPLES}/triplets/train.tsv --validation-files a.csv "
        "--epochs 1 --learning-rate 0 --dtype float"
    )
    assert (trained.scores["examples"], trained.scores[name]) == (16, pytest.approx(expected))


@pytest.mark.parametrize(
    "content",
    [
        TRIPLETS.iloc[:, ::-1].rename(columns=str.title).to_csv(sep=";"),
        "My triplets,,\n" + TRIPLETS.to_csv(index=False) + ",,\n",
        TRIPLETS.set_axis(["query", "passage", "hard_negative"], axis=1).assign(id=range(16)).to_json(orient="records"),
        TRIPLETS.to_csv(index=False, header=False),
    ],
    ids=["reordered", "title", "json", "no header"],
)
def test_triplets_as_people_save_them(cli, pretrained, content):
    command = f"--task embedding --init-from {pretrained} --training-steps 1 --input-files"
    path = write("a.json" if content.startswith("[") else "a.csv", content)
    assert cli(f"{command} {path}").weights == cli(f"{command} {SAMPLES}/triplets/train.tsv").weights


def test_tables_that_are_no_pairs_are_refused(cli, pretrained):
    command = f"--task embedding --init-from {pretrained} --input-files"
    cli.refuses(f"{command} {SAMPLES}/sentiment/train.tsv", "two texts")
    cli.refuses(f"{command} {write('b.csv', SCORED.assign(score=1).to_csv(index=False))}", "one score")
    ticked = write("ticked.csv", "text1,text2,duplicate\nHello there.,Hi there.,x\nGood night.,It is late.,\n")
    cli.refuses(f"{command} {ticked}", "line 3: 1 of 2 pairs have no score")
    cli.refuses(
        f"{command} {write('a.csv', SCORED.rename(columns={'score': 'grade'}).to_csv(index=False))}",
        "'grade'",
        "--label-column",
    )


def test_predict_streams_an_array(cli, monkeypatch):
    expected = published().encode(["cold water", "the river"])
    write("a.txt", "cold water\n\nthe river\n" * 400)
    assert (
        "400 of 1,200 rows have no text"
        in cli("predict --init-from theirs --input-files a.txt --output a.npy --dtype float").log
    )
    np.testing.assert_allclose(
        np.load("a.npy"), np.tile([expected[0], 0 * expected[0], expected[1]], (400, 1)), atol=1e-4
    )
    assert cli("predict --init-from theirs 'the river' --dtype float").lines[0]["embedding"] == pytest.approx(
        expected[1], abs=1e-4
    )
    cli.refuses("predict --init-from model --input-files a.txt --output b.npy", "no embedding model")
    plain = briskbert.load("model", task="embedding", dtype="FLOAT").embed(["the river"])
    np.testing.assert_allclose(plain, expected[1:], atol=1e-4)
    assert briskbert.load("theirs").logits([2, 9, 3])["hidden"].shape == (3, 36)


def test_a_run_resumes_and_prunes_its_folders(cli):
    published(dense=True)
    command = f"--task embedding --init-from theirs --batch-size 4 --steps-per-save 1 --keep-checkpoints 1 {CONSTANT}"
    command += " --no-validation"
    cli(f"{command} --training-steps 2 --run-dir run")
    write("run/model/1_Pooling/mine.txt", "mine")
    assert (
        cli(f"{command} --training-steps 4 --run-dir run --resume").weights
        == cli(f"{command} --training-steps 4").weights
    )
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-4"]
    assert Path("run/model/1_Pooling/mine.txt").read_text() == "mine"


def test_what_cannot_be_reproduced_is_refused(cli):
    published(prompts={"query": "so "})
    pooling = Path("theirs/1_Pooling/config.json")
    write(pooling, json.dumps(json.loads(pooling.read_text()) | {"include_prompt": False}))
    cli.refuses("predict --init-from theirs --prompt-name query a", "include_prompt")
    listing = json.loads(Path("theirs/modules.json").read_text())
    write("theirs/modules.json", json.dumps([*listing, {"path": "2", "type": "sentence_transformers.LayerNorm"}]))
    cli.refuses("predict --init-from theirs a", "LayerNorm", "--pooling")
    write("theirs/modules.json", json.dumps([listing[0], listing[1] | {"path": "../model"}]))
    cli.refuses("predict --init-from theirs a", "outside its own folder")
