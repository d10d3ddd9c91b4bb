"""A long text's pieces, their vectors and their rows, and vectors that are shortened."""

import json
import random
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from sentence_transformers import SentenceTransformer

import briskbert
from briskbert.data.pairs.rows import encode_after
from briskbert.data.pieces import pieces_of
from briskbert.families import FAMILIES
from briskbert.spec.heads import MASKED_LM, Embedding
from tests.helpers import write
from tests.searches import trec_scores, write_folder
from tests.server.running import serving
from tests.test_embeddings import published
from tests.test_families import publish
from tests.topics import encoder

SENTENCES = ["Ba bb bc bd.", "Be bf.", "La lb lc ld le.", "Pa pb pc!", "Pd pe pf pg?"]
LONG = f"  {' '.join(SENTENCES[:3])}\r\n\r\n{' '.join(SENTENCES[3:])}\n"
PIECES = [" ".join(SENTENCES[:2]), SENTENCES[2], " ".join(SENTENCES[3:])]  # of up to 9 tokens
WINDOWS = "--init-from start --dtype float --long-texts windows --sequence-length 11"


@pytest.fixture
def theirs(tmp_path):
    return SentenceTransformer(str(encoder(tmp_path / "start")), device="cpu")


@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_cover_a_text_and_fit(family):
    publish(family, MASKED_LM, with_tokenizer=True)
    tokenizer, chooser = briskbert.load("model").tokenizer, random.Random(0)
    parts = ["the", "River", ". ", "? ", " ", " ", "  ", "\n", "\r\n\r\n", "é", "🙂", "东京", "。", "\u200b", "x" * 30]
    texts = ["".join(chooser.choices(parts, k=chooser.randrange(1, 120))) for _ in range(40)]
    encode = partial(encode_after, "the ", Embedding(), tokenizer)
    for text, pieces in zip(texts, pieces_of(texts, encode, 16, tokenizer), strict=True):
        edges = [0, *(edge for piece in pieces for edge in piece[:2]), len(text)]
        assert edges == sorted(edges)
        assert not "".join(text[end:start] for end, start in zip(edges[::2], edges[1::2], strict=True)).strip()
        for start, end, tokens in pieces:
            assert len(tokens) <= 16 and tokens.tolist() == tokenizer.encode([f"the {text[start:end]}"])[0]


def test_each_piece_gets_a_row(cli, theirs):
    write("docs/long.txt", LONG.encode())
    write("docs/short.txt", "ba bb")
    write("docs/void.txt", "")
    expected = [("docs/long.txt", at, LONG.index(text), LONG.index(text) + len(text)) for at, text in enumerate(PIECES)]
    expected.append(("docs/short.txt", 0, 0, 5))
    command = f"predict {WINDOWS} --documents --input-files docs"
    for name in "a.parquet", "a.jsonl":
        cli(f"{command} --output {name}")
    table = pyarrow.parquet.read_table("a.parquet")
    assert table.schema.field("embedding").type == pyarrow.list_(pyarrow.float32(), 32)
    for rows in (
        table.to_pylist(),
        list(map(json.loads, Path("a.jsonl").read_text().splitlines())),
        cli(command).lines[:4],
    ):
        assert [(row["id"], row["piece"], row["start"], row["end"]) for row in rows] == expected
        assert [row["text"] for row in rows] == [*PIECES, "ba bb"]
        np.testing.assert_allclose([row["embedding"] for row in rows], theirs.encode([*PIECES, "ba bb"]), atol=1e-5)
    cli.refuses(f"{command} --output a.npy", ".parquet")
    cli.refuses(f"{command} --prompt '{'ba ' * 9}'", "no room")
    write("a.csv", f'name,text\r\nx,"{LONG}"\r\n'.encode())
    cli(f"predict {WINDOWS} --input-files a.csv --text-columns text --output b.parquet")
    rows = pyarrow.parquet.read_table("b.parquet").to_pylist()
    assert [(row["id"], row["name"], LONG[row["start"] : row["end"]]) for row in rows] == [
        ("0", "x", t) for t in PIECES
    ]


def test_a_long_passage_counts_by_its_best_piece(cli, theirs):
    scores = theirs.similarity(theirs.encode("pa pd"), theirs.encode([*PIECES, "pa la ba"]))[0].tolist()
    ranked = briskbert.load("start", dtype="float", sequence_length=11).rank("pa pd", ["pa la ba", LONG])
    best = {"index": 1, "score": scores[2], "start": LONG.index("Pa"), "end": len(LONG) - 1}
    assert ranked == [pytest.approx(best, abs=1e-5), pytest.approx({"index": 0, "score": scores[3]}, abs=1e-5)]
    qrels = {"unused": {"long": 1}, "q": {"long": 1}}
    write_folder("data", {"short": "pa la ba", "long": LONG.strip()}, {"unused": "ba", "q": "pa pd"}, qrels)
    for flags, score in ("", scores[2]), ("--long-texts cut", scores[0]):
        expected = trec_scores({"q": qrels["q"]}, {"q": {"short": scores[3], "long": score}})
        assert cli(f"{WINDOWS} {flags} --no-training --input-files data").scores["mrr_at_10"] == expected["mrr_at_10"]
    assert scores[0] < scores[3] < scores[2]


def test_shortened_vectors_keep_their_unit_length(cli):
    texts = ["the river", "cold"]
    expected = published(dense=True).encode(texts, truncate_dim=6, normalize_embeddings=True)
    model, short = (briskbert.load("theirs", dtype="float", dimensions=size) for size in (None, 6))
    for name in "a.npy", "a.parquet":
        cli(f"predict --init-from theirs --dtype float --dimensions 6 'the river' cold '' --output {name}")
    column = pyarrow.parquet.read_table("a.parquet")["embedding"].to_pylist()
    for vectors in model.embed([*texts, ""], dimensions=6), short.embed([*texts, ""]), np.load("a.npy"), column:
        np.testing.assert_allclose(vectors, [*expected, [0] * 6], atol=1e-5)
    assert short.rank(*texts[:1], texts[1:])[0]["score"] == pytest.approx(expected[0] @ expected[1], abs=1e-5)
    with pytest.raises(briskbert.InputError, match="20 numbers"):
        model.embed(texts, dimensions=21)


@pytest.mark.slow
def test_the_server_has_prompts_and_pieces(theirs):
    with serving(f"{WINDOWS} --query-prompt 'login ' --dimensions 8") as server:
        assert [line["text"] for line in server("/answer", inputs=LONG)] == PIECES
        (vector,) = server("/embed", inputs="pa pd", prompt_name="query")
        (whole,) = server("/v1/embeddings", input=LONG)["data"]
        (ranked,) = server("/rerank", query="pa pd", texts=[LONG])
    query, *pieces = theirs.encode(["login pa pd", *PIECES], truncate_dim=8, normalize_embeddings=True)
    assert vector == pytest.approx(query, abs=1e-5) and whole["truncated"] and len(whole["embedding"]) == 8
    assert ranked["score"] == pytest.approx((pieces @ query).max(), abs=1e-5)
