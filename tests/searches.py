"""A small search in the words of tests/topics.py, as a folder in BEIR's layout."""

import json

import numpy as np
import pytrec_eval

from tests.helpers import write
from tests.topics import WORDS

MEASURES = {"ndcg_at_10": "ndcg_cut_10", "mrr_at_10": "recip_rank", "recall_at_100": "recall_100"}


def made_up_search(documents=130, queries=24, seed=0):
    """A query has three words of its best document. Another document is fairly relevant, and a third is not."""
    rng = np.random.default_rng(seed)
    corpus = {f"d{at}": " ".join(rng.choice(WORDS, 7, replace=False)) for at in range(documents)}
    asked = {f"q{at}": " ".join(corpus[f"d{at}"].split()[:3]) for at in range(queries)}
    return corpus, asked, {f"q{at}": {f"d{at}": 2, f"d{at + 30}": 1, f"d{at + 60}": 0} for at in range(queries)}


def write_folder(folder, corpus, queries, qrels):
    """Every other query is for training. A document's first word is its title."""
    parts = {identity: text.partition(" ") for identity, text in corpus.items()}
    records = [{"_id": identity, "title": title, "text": text} for identity, (title, _, text) in parts.items()]
    write(f"{folder}/corpus.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    write(f"{folder}/queries.jsonl", "".join(json.dumps({"_id": at, "text": queries[at]}) + "\n" for at in queries))
    for start, split in enumerate(["train", "test"]):
        lines = [f"{at}\t{of}\t{grade}\n" for at in list(qrels)[start::2] for of, grade in qrels[at].items()]
        write(f"{folder}/qrels/{split}.tsv", "query-id\tcorpus-id\tscore\n" + "".join(lines))
    return folder


def split_of(qrels, split):
    return {at: qrels[at] for at in list(qrels)[split == "test" :: 2]}


def trec_scores(qrels, run):
    """trec_eval's reciprocal rank has no cut-off, so it is put to 0 below rank 10."""
    by_query = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recip_rank", "recall.100"}).evaluate(run)
    for each in by_query.values():
        each["recip_rank"] *= each["recip_rank"] > 0.095
    return {ours: sum(each[theirs] for each in by_query.values()) / len(qrels) for ours, theirs in MEASURES.items()}


def ranking_scores(scores):
    return {name: scores[name] for name in MEASURES}
