"""Published models give transformers' tokens and answers, on awkward text in several scripts."""

import numpy as np
import pandas
import pytest
import torch
import transformers
from scipy import stats
from sentence_transformers import CrossEncoder, SentenceTransformer
from seqeval.metrics.sequence_labeling import f1_score, get_entities

import briskbert
from briskbert.data.tokenizer_files import load_tokenizer
from briskbert.spec.model import ModelSpec
from tests.helpers import SAMPLES

TEXTS = [
    "A gorgeous, witty film — isn't it?  Two  spaces,\ta tab\nand a new line. ",
    "  Ça va très bien, naïve Zoë; STRASSE Straße ǅ ﬁn İstanbul e\u0301",
    "Это был худший фильм года… Η ταινία ήταν υπέροχη!",
    "東京は大きい都市です。这部电影很好看。영화가 정말 재미있었어요",
    "هذا الفيلم رائع جدًا ‏שלום עולם यह फ़िल्म बहुत अच्छी थी ภาพยนตร์เรื่องนี้ดี",
    "🙂👩‍👩‍👧 $3.50 a@b.co #tag ½ ２０２６ \u00a0nbsp\u200bzero\u00adsoft \x00\x7f",
    "Markers in the text: [SEP] [PAD] <s> </s> <pad> <unk> " + "x" * 120,
]
MODERN = "answerdotai/ModernBERT-base"
MASKED = ["distilbert/distilbert-base-uncased", "distilbert/distilroberta-base", "FacebookAI/xlm-roberta-base", MODERN]
DEBERTA, MPNET = "cross-encoder/nli-deberta-v3-small", "sentence-transformers/all-mpnet-base-v2"
CLASSIFIERS = ["distilbert/distilbert-base-uncased-finetuned-sst-2-english"]
READERS = ["deepset/roberta-base-squad2", "distilbert/distilbert-base-cased-distilled-squad"]
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def theirs(name, kind):
    return transformers.AutoTokenizer.from_pretrained(name), getattr(transformers, kind).from_pretrained(name).eval()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", [*MASKED, *CLASSIFIERS, *READERS, RANKER, DEBERTA, MPNET])
def test_ids_segments_and_offsets(hub, name, tmp_path):
    model = briskbert.load(hub(name))
    ours = model.tokenizer
    ours.save(tmp_path, 512)
    expected, copy = (transformers.AutoTokenizer.from_pretrained(source) for source in (name, tmp_path))
    for tokenizer in ours, load_tokenizer(str(tmp_path)):
        for text, other in zip(TEXTS, TEXTS[::-1], strict=True):
            wanted = expected(text, add_special_tokens=False, return_offsets_mapping=True)
            encoding = tokenizer.backend.encode(text, add_special_tokens=False)
            assert (encoding.ids, encoding.offsets) == (wanted.input_ids, wanted.offset_mapping)
            pair, wanted = (
                tokenizer.template.frame(*map(np.array, tokenizer.encode([text, other]))),
                expected(text, other),
            )
            assert pair.ids.tolist() == wanted.input_ids == copy(text, other).input_ids
            assert model.spec.segment_types < 2 or pair.segments.tolist() == wanted.token_type_ids


@pytest.mark.parametrize("name", MASKED)
def test_filling_masks(hub, name):
    (tokenizer, model), ours = theirs(hub(name), "AutoModelForMaskedLM"), briskbert.load(name, dtype="FLOAT")
    texts = [f"{text[:20]} {tokenizer.mask_token} {text[20:]}" for text in TEXTS]
    for text, answer in zip(texts, ours.predict(texts, top=1), strict=True):
        inputs = tokenizer(text, return_tensors="pt")
        best = model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id].softmax(1).max(1)
        assert answer["masks"] == [pytest.approx({tokenizer.decode(best.indices): float(best.values)}, abs=1e-4)]


@pytest.mark.parametrize("length", [100, 1000, 8000])
def test_modernbert_gives_transformers_logits_on_long_texts(hub, length):
    tokenizer, model = theirs(hub(MODERN), "AutoModelForMaskedLM")
    # Four layers have both kinds of attention, and take a fifth of the time.
    layers = len(model.model.layers) if length < 8000 else 4
    del model.model.layers[layers:]
    text = (SAMPLES / "corpus/train.txt").read_text() * 3
    ids, masked = tokenizer(text, truncation=True, max_length=length).input_ids, np.arange(3, length, length // 20)
    ids = np.array(ids)
    ids[masked] = tokenizer.mask_token_id
    assert len(ids) == length
    expected = model.decoder(model.head(model.model(torch.from_numpy(ids)[None]).last_hidden_state[0, masked]))
    for backend in ("engine", "pytorch") if length < 8000 else ("engine",):
        ours = briskbert.load(MODERN, dtype="FLOAT", backend=backend, num_layers=layers).logits(ids, masked=masked)
        np.testing.assert_allclose(ours["mlm"], expected, atol=1e-3, rtol=0)


def test_modernberts_outliers_do_not_spoil_int8(hub, monkeypatch):
    def logs(dtype):
        model = briskbert.load(hub(MODERN), dtype=dtype)
        words = model.tokenizer.encode([(SAMPLES / "corpus/train.txt").read_text()])[0][:200]
        ids, masked = model.tokenizer.template.frame(np.array(words)).ids, np.arange(3, 200, 7)
        ids[masked] = model.tokenizer.ids["[MASK]"]
        return torch.from_numpy(model.logits(ids, masked=masked)["mlm"]).log_softmax(1)

    full, rotated = logs("FLOAT"), logs("INT8")
    monkeypatch.setattr(ModelSpec, "rotates_for_int8", False)
    with_rotation, without = (float((full.exp() * (full - each)).sum(1).mean()) for each in (rotated, logs("INT8")))
    assert with_rotation < min(0.03, without / 2)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifying(hub, name):
    texts = [*TEXTS, "Dull and slow. " * 60 + "And then it is a wonderful, moving triumph. " * 60]
    expected = transformers.pipeline("text-classification", hub(name))(texts, truncation=True)
    for answer, wanted in zip(
        briskbert.load(name, dtype="FLOAT", long_texts="cut").predict(texts), expected, strict=True
    ):
        assert (answer["label"], answer["probability"]) == (wanted["label"], pytest.approx(wanted["score"], abs=1e-4))


@pytest.mark.parametrize("name", READERS)
def test_answering(hub, name):
    tokenizer, model = theirs(hub(name), "AutoModelForQuestionAnswering")
    ours = briskbert.load(name, dtype="FLOAT")
    for text in TEXTS:
        question, context = "Who built the bridge?", f"{text} The bridge was built by  Zoë Müller in 1887. {text}"
        inputs = tokenizer(question, context, return_tensors="pt")
        output, inside = model(**inputs), torch.tensor([part == 1 for part in inputs.sequence_ids()])
        first, last = (int(logits[0].where(inside, -torch.inf).argmax()) for logits in output.values())
        start, end = inputs.token_to_chars(first).start, inputs.token_to_chars(last).end
        (answer,) = ours.predict([(question, context)])
        assert (answer["answer"], answer["start"], answer["end"]) == (context[start:end], start, end)


def test_a_long_pair_is_scored_at_the_models_own_length(hub):
    tokenizer, model = theirs(hub(RANKER), "AutoModelForSequenceClassification")
    filler = " ".join(TEXTS[:3])
    pairs = [("who built the bridge", f"{filler * times} Zoë built the bridge.") for times in (1, 5, 30)]
    pairs.append((filler * 9, filler * 7))
    for pair, answer in zip(pairs, briskbert.load(RANKER, dtype="FLOAT").predict(pairs), strict=True):
        logit = model(**tokenizer(*pair, truncation=True, return_tensors="pt")).logits
        assert answer["value"] == pytest.approx(float(logit), abs=1e-3)


def test_deberta_gives_its_publishers_answers(hub):
    pairs = [*zip(TEXTS, TEXTS[::-1], strict=True), (" ".join(TEXTS * 2), "The film was good.")]
    theirs = CrossEncoder(hub(DEBERTA), device="cpu")
    expected = theirs.predict(pairs, batch_size=1, apply_softmax=True)
    for backend, dtype, tolerance in ("engine", "float", 1e-4), ("pytorch", "float", 1e-4), ("engine", "int8", 0.25):
        answers = briskbert.load(DEBERTA, dtype=dtype, backend=backend, long_texts="cut").predict(pairs, top=3)
        ours = [[answer["labels"][label] for label in theirs.config.id2label.values()] for answer in answers]
        np.testing.assert_allclose(ours, expected, atol=tolerance)


def test_mpnet_gives_its_publishers_vectors(hub):
    texts = [*TEXTS, "A <mask> and [UNK].", " ".join(TEXTS * 3)]
    expected = SentenceTransformer(hub(MPNET), device="cpu").encode(texts, batch_size=1)
    for backend in "engine", "pytorch":
        np.testing.assert_allclose(
            briskbert.load(MPNET, dtype="float", backend=backend).embed(texts), expected, atol=1e-4
        )
    assert (briskbert.load(MPNET, dtype="int8").embed(texts) * expected).sum(1).min() > 0.98


def test_a_tagger_gives_transformers_tags_on_wikigold(cli, hub, shared):
    name, path = hub("dslim/bert-base-NER"), shared / "ner/wikigold.conll"
    run = cli(f"--init-from {name} --no-training --input-files {path} --max-examples 300 --dtype float")
    blocks = [block for block in path.read_text().split("\n\n") if block.strip() and "-DOCSTART-" not in block][:300]
    sentences = [list(zip(*map(str.split, block.strip().splitlines()), strict=True)) for block in blocks]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, found = transformers.AutoModelForTokenClassification.from_pretrained(name), []
    for (words, _), ours in zip(sentences, run.json("predictions.json").values(), strict=True):
        inputs = tokenizer(list(words), is_split_into_words=True, return_tensors="pt")
        with torch.no_grad():
            best = model(**inputs).logits[0].argmax(1).tolist()
        found.append([model.config.id2label[best[inputs.word_ids().index(word)]] for word in range(len(words))])
        theirs = [(label, " ".join(words[first : last + 1])) for label, first, last in get_entities(found[-1])]
        assert [(entity["label"], entity["text"]) for entity in ours] == theirs
    assert run.scores["f1"] == pytest.approx(f1_score([list(tags) for _, tags in sentences], found))


def test_minilm_gives_sentence_transformers_vectors_and_score(cli, hub, shared):
    name, path = hub("sentence-transformers/all-MiniLM-L6-v2"), shared / "pairs/stsb/test.csv"
    theirs, table = SentenceTransformer(name, device="cpu"), pandas.read_csv(path, header=None)
    texts = [*table[0], " ".join(table[1][:60])]  # the last is cut at the model's own length
    first, second = theirs.encode(texts), theirs.encode(list(table[1]))
    np.testing.assert_allclose(briskbert.load(name, dtype="FLOAT").embed(texts), first, atol=1e-4)
    expected = stats.spearmanr((first[:-1] * second).sum(1), table[2]).statistic
    for dtype, tolerance in ("float", 1e-4), ("int8", 0.005):
        scores = cli(f"--init-from {name} --inference --input-files {path} --dtype {dtype}").scores
        assert scores["spearman"] == pytest.approx(expected, abs=tolerance)
