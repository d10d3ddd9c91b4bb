"""A model that is ready to answer: it encodes requests, infers and decodes. `briskbert.load` and `predict` give one."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import google_crc32c
import numpy as np

from briskbert.backends import open_session
from briskbert.backends.session import Session, check_finite, in_batches
from briskbert.base.errors import InputError, some_of
from briskbert.base.files import user_path
from briskbert.config.catalog import Values
from briskbert.config.declare import flag
from briskbert.config.options import Layer, Options
from briskbert.config.resolve import resolve_options
from briskbert.data.examples import Array, Arrays, Batch, Dataset, Example, Logits, collate, digest_of
from briskbert.data.labels.positive import plain_positive_index, positive_index
from briskbert.serve.encoded import ONE_VECTOR, Encoded, Overrides, with_empty_answers
from briskbert.serve.load import CheckedIds, data_spec, open_model, runtime_of
from briskbert.serve.processors import processor_class
from briskbert.serve.processors.base import TRUNCATED, Answer, Outputs, Processor
from briskbert.serve.processors.vectors import VectorProcessor, shortened
from briskbert.serve.python_inputs import checked_integers, checked_text, checked_texts, requests_of
from briskbert.serve.ranking import ByPairs, ByVectors, Ranking, requests_for
from briskbert.serve.requests import Request
from briskbert.serve.row_counts import RowCounts
from briskbert.serve.zero_shot import ByEntailment, ByLikeness, Candidates, ZeroShot, entailment_index
from briskbert.spec.heads import CLASSIFIER, EMBEDDER, NO_HEAD, PASSAGE, QUERY, REGRESSOR, SPAN, VECTOR

log = logging.getLogger(__name__)

_REQUESTS_AT_ONCE, _TEXTS_AT_ONCE = 256, 2048


class Model:
    """Several threads may call one at the same time, and so may a forked process."""

    def __init__(self, options: Options, checksum: str | None = None) -> None:
        """With a `checksum`, it refuses files that hold another model."""
        if "low_latency_inference" not in options.flagged:  # A run's config.json says false, as the run was training.
            options = options.replace(low_latency_inference=True)
        self.options, self._checkpoint, model = open_model(options, serving=True)
        self.spec, self.tokenizer = model.spec, model.tokenizer
        kind, is_published = processor_class(self.spec.head), "task" not in self._checkpoint.stored_options
        self.processor = kind(data_spec(self.options), self.spec.labels, self.spec.embedding, is_published=is_published)
        self._processor_with = lru_cache(64)(partial(Overrides.applied_to, processor=self.processor))
        self._by_likeness = lru_cache(16)(ByLikeness)  # Each keeps its labels' vectors.
        if self.spec.head == CLASSIFIER and (label := self.options.fine_tuning.positive_label) is not None:
            positive_index(self.spec.labels, label)  # This refuses a wrong name.
        if self.spec.head == EMBEDDER and (way := self.options.fine_tuning.long_texts) not in (None, "windows", "cut"):
            log.warning(f"No effect here: --long-texts {way} (an embedding model takes windows or cut).")
        self._checksum = self._checksum_of(model.weights, checksum)
        # A copy may be opened from another working folder.
        vocabulary = options.data.vocab_file
        is_path = {"init_from": self._checkpoint.is_local, "vocab_file": vocabulary and user_path(vocabulary).exists()}
        paths = {key: str(user_path(options[key]).absolute()) for key in is_path if is_path[key] and options[key]}
        self._flags = options.layers[Layer.FLAGS] | paths
        self.session = open_session(runtime_of(self.options), self.spec, model.weights)

    def _checksum_of(self, weights: Arrays, expected: str | None) -> str:
        """Gives a checksum of the settings and of every weight."""
        checksum = digest_of(self.digest, list(map(google_crc32c.value, weights.values())))
        if expected not in (None, checksum):
            raise InputError(
                f"{self._checkpoint.source}: it no longer holds the model that was loaded from there. "
                "Put the same files in that place on every machine, or load the model again."
            )
        return checksum

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle or a copy holds no weights, only where they are and how to know them."""
        return reopen, (self.options.layers[Layer.PRESET], self._flags, self._checksum)

    @cached_property
    def digest(self) -> str:
        """Tells two models apart by their settings and a sample of each tensor, wherever their files are."""
        checkpoint, stored = self._checkpoint, sorted(self._checkpoint.stored_options.items())
        spec = [getattr(self.spec, f.name) for f in dataclasses.fields(self.spec) if f.name not in ("family", "head")]
        vocabulary = self.tokenizer and self.tokenizer.fingerprint
        return digest_of(checkpoint.digest, self.spec.family.model_type, self.spec.head.name, spec, stored, vocabulary)

    def predict(self, inputs: Iterable[Any], top: int | None = None) -> list[Answer]:
        """One answer for each text, pair of texts, (question, context), or row of a DataFrame or list of records."""
        self.check_prompt("Give prompt_name='query' or prompt_name='document' to `load`, or prompt='' for neither.")
        return self._predict(inputs, top, None)

    def classify(
        self,
        texts: Iterable[Any],
        labels: str | Iterable[str],
        hypothesis_template: str | None = None,
        multi_label: bool = False,
    ) -> list[Answer]:
        """Each text's probability for each of these labels, on which the model has not been trained."""
        template = None if hypothesis_template is None else checked_text(hypothesis_template, "hypothesis_template")
        names = checked_text(labels, "labels") if isinstance(labels, str) else checked_texts(labels)
        return self._predict(texts, None, self.zero_shot(Candidates.of(names, template, multi_label)))

    def zero_shot(self, candidates: Candidates) -> ZeroShot:
        self.check_ready()
        source, labels, named = self._checkpoint.source, self.spec.labels, self.options.fine_tuning.positive_label
        if self.spec.head == EMBEDDER:
            return self._by_likeness(candidates)
        if self.spec.head != CLASSIFIER or self.processor.texts_per_request == 1:
            raise InputError(f"{source}: it cannot judge candidate labels. Choose an embedding model or an NLI model.")
        entailment = entailment_index(labels, source) if named is None else positive_index(labels, named)
        return ByEntailment(candidates, labels, entailment)

    def reader(self, zero_shot: ZeroShot | None) -> Processor:
        """The processor that finds an input's texts. Candidate labels go with one text, though NLI reads pairs."""
        return ONE_VECTOR.applied_to(VectorProcessor(self.processor.settings)) if zero_shot else self.processor

    def _predict(self, inputs: Iterable[Any], top: int | None, zero_shot: ZeroShot | None) -> list[Answer]:
        self.check_ready()
        requests, counts = requests_of(inputs, self.reader(zero_shot)), RowCounts()
        blocks = (requests[start : start + _REQUESTS_AT_ONCE] for start in range(0, len(requests), _REQUESTS_AT_ONCE))
        answers = [answer for block in blocks for answer in self.answer(block, top, zero_shot)]
        for request, answer in zip(requests, answers, strict=True):
            counts.add(request, answer)
        counts.refuse_if_all_failed()
        counts.warn(self.length_option)
        if counts.failed.count:
            log.warning(counts.failures)
        return answers

    def answer(
        self, requests: Sequence[Request], top: int | None = None, zero_shot: ZeroShot | None = None
    ) -> list[Answer]:
        """One that has no text, or cannot be answered, gets an answer of nulls, and leaves the others as they are."""
        self.check_ready()
        _checked_count(top, "top")
        filled = [request for request in requests if not request.is_empty]
        if zero_shot is None:
            return with_empty_answers(requests, self.answers(filled, Overrides(top)), self.processor.fields)
        answers = [self.answers(*question) for question in zero_shot.questions(filled)]
        return with_empty_answers(requests, zero_shot.answers(filled, answers, top), zero_shot.fields)

    def encode(self, requests: Sequence[Request], overrides: Overrides) -> Encoded:
        tokenizer = self.tokenizer
        assert tokenizer is not None
        if overrides.cuts_left not in (None, tokenizer.cuts_left):
            tokenizer = tokenizer.cutting_other_side
        return Encoded(requests, self._processor_with(overrides), tokenizer, overrides.top)

    def answers(self, requests: Sequence[Request], overrides: Overrides) -> list[Answer]:
        """Unlike `answer`, it gives the model empty texts too."""
        answers: list[Answer] = []
        for start in range(0, len(requests), _TEXTS_AT_ONCE):
            encoded = self.encode(requests[start : start + _TEXTS_AT_ONCE], overrides)
            answers += encoded.answers(self._forward(encoded.examples))
        return answers

    @property
    def length_option(self) -> str:
        """The flag and the value to which an answer's text is cut, for a message."""
        key = "max_query_length" if self.spec.head == SPAN else "sequence_length"
        return f"{flag(key)} {self.options[key]}"

    def embed(
        self,
        texts: Iterable[str],
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Array:
        """Gives float32 [texts, width], with zeros for an empty text. Without a prompt, the model's default is used."""
        width = self.embedding_width()
        if (dimensions := _checked_count(dimensions, "dimensions") or width) > width:
            raise InputError(f"dimensions is {dimensions}, but the vectors have {width} numbers. Ask for fewer.")
        assert isinstance(self.processor, VectorProcessor) and self.tokenizer is not None
        if prompt is None and prompt_name is None:
            self.check_prompt("Give prompt_name='query' or prompt_name='document', or prompt='' for neither.")
        prefix = self.processor.prompt(
            None if prompt is None else checked_text(prompt, "prompt"),
            None if prompt_name is None else checked_text(prompt_name, "prompt_name"),
        )
        listed, length = checked_texts(texts), self.options.data.sequence_length
        vectors, cut = np.empty((len(listed), dimensions), np.float32), np.zeros(len(listed), bool)
        for start in range(0, len(listed), _TEXTS_AT_ONCE):
            block = slice(start, start + _TEXTS_AT_ONCE)
            examples = self.processor.encode_texts(listed[block], prefix, length, self.tokenizer)
            whole = np.concatenate([logits["embedding"] for _, logits in self._forward(examples)])
            vectors[block] = shortened(whole, dimensions, self.spec.embedding)
            cut[block] = examples.is_cut
        _warn_of_cuts(cut.tolist(), length)
        if cut.any() and self.processor.in_pieces:
            log.warning("`embed` gives one vector for each text. `predict` gives one for each piece.")
        if empty := [row for row, text in enumerate(listed) if not text.strip()]:
            log.warning(f"{len(empty):,} of {len(listed):,} texts are empty, so their vectors are 0: {some_of(empty)}.")
            vectors[empty] = 0
        return vectors

    def check_prompt(self, remedy: str) -> None:
        """For texts that are not said to be queries or documents. Prompts that the user gave must not go unused."""
        tuning, embedding = self.options.fine_tuning, self.spec.embedding
        if self.spec.head != EMBEDDER or tuning.prompt is not None or tuning.prompt_name:
            return
        if tuning.query_prompt or tuning.document_prompt:
            raise InputError(f"It is not known whether the texts are queries or documents. {remedy}")
        if embedding.prompt(*PASSAGE) and not embedding.prompt():
            log.warning(f"The model has prompts for queries and documents, and these texts get neither. {remedy}")

    def embedding_width(self) -> int:
        """Refuses a model that makes none."""
        if self.spec.head != EMBEDDER:
            self._checkpoint.refuse_other_embedding()
            raise InputError(
                f"{self._checkpoint.source}: it is no embedding model. Choose one, train it with --task embedding, "
                "or open it with that task to pool its tokens as they are."
            )
        self.check_ready()
        return self.options.fine_tuning.dimensions or self.spec.width_of(VECTOR)

    def rank(
        self, query: str, passages: Iterable[str], positive_label: str | None = None, top: int | None = None
    ) -> list[Answer]:
        """The `top` passages or all, the best first, each with its `index` and `score`.

        The model embeds texts, or scores pairs. A classifier of pairs ranks by the probability of its `positive_label`.
        """
        _checked_count(top, "top")
        tuning = self.options.fine_tuning
        if (tuning.prompt or tuning.prompt_name) and tuning.query_prompt is None and tuning.document_prompt is None:
            log.warning("No effect on `rank`: prompt and prompt_name. Give query_prompt and document_prompt to `load`.")
        ranking = self.ranking(checked_text(query, "query"), checked_texts(passages), positive_label)
        answers = [self.answers(*question) for question in ranking.questions]
        for (_, overrides), its_answers in zip(ranking.questions, answers, strict=True):
            length = overrides.sequence_length or self.options.data.sequence_length
            _warn_of_cuts([TRUNCATED in answer for answer in its_answers], length)
        return ranking.ranked(answers)[:top]

    def ranking(self, query: str, passages: Sequence[str], positive_label: str | None = None) -> Ranking:
        """What `rank` asks the model. It refuses one that cannot rank."""
        if not query.strip():
            raise InputError("The query is empty. Give a text.")
        if positive_label is not None and self.spec.head != CLASSIFIER:
            raise InputError(f"{self._checkpoint.source}: it has no classes. Leave out positive_label.")
        if self.spec.head != EMBEDDER:
            return ByPairs(query, passages, self.processor, self._positive_class(positive_label))
        self.check_ready()
        embedding, settings = self.spec.embedding, self.processor.settings
        of_query = Overrides.for_vectors(embedding.prompt(*QUERY), settings.length_for(embedding.query_length))
        of_passages = Overrides.for_vectors(embedding.prompt(*PASSAGE), settings.length_for(embedding.document_length))
        return ByVectors(
            (requests_for([query]), of_query.reading("cut")),
            (requests_for(passages), of_passages.reading(settings.fine_tuning.long_texts or "windows")),
            embedding.similarity,
        )

    def _positive_class(self, positive_label: str | None) -> int | None:
        """The class by which a cross-encoder ranks, or None if it has one output."""
        source, labels = self._checkpoint.source, self.spec.labels
        self._checkpoint.refuse_other_head()
        if self.spec.head not in (REGRESSOR, CLASSIFIER) or self.processor.texts_per_request == 1:
            self._checkpoint.refuse_other_embedding()
            raise InputError(
                f"{source}: it cannot rank. Choose an embedding model, or a cross-encoder that gives a pair one score "
                "or a class."
            )
        self.check_ready()
        if self.spec.head == REGRESSOR:
            return None
        given = self.options.fine_tuning.positive_label if positive_label is None else str(positive_label)
        index = plain_positive_index(labels) if given is None else positive_index(labels, given)
        if index is None:
            raise InputError(
                f"{source}: it does not say which of its classes ({some_of(list(map(repr, labels)), 10)}) marks a good "
                "passage. Name it in positive_label, of `rank` or `load`, or train with --positive-label."
            )
        return index

    def check_ready(self) -> None:
        """Refuse a model that can give logits, but no answers."""
        source = self._checkpoint.source
        self._checkpoint.refuse_other_head()
        if self.spec.head == NO_HEAD:
            self._checkpoint.refuse_other_embedding()
            raise InputError(
                f"{source}: an encoder without a head predicts nothing. Fine-tune it first, or add --task embedding."
            )
        if self.tokenizer is None:
            self._checkpoint.refuse_other_tokenizer()
            raise InputError(f"{source}: it comes without a vocabulary. Give its tokenizer's file in --vocab-file.")

    def logits(self, ids: Sequence[int], segments: Sequence[int] | None = None, masked: Sequence[int] = ()) -> Logits:
        """The head's outputs for one sequence of token ids, with its special tokens."""
        tokens, positions, spec = checked_integers(ids, "ids"), checked_integers(masked, "masked"), self.spec
        parts = np.zeros_like(tokens) if segments is None else checked_integers(segments, "segments")
        if not 0 < len(tokens) <= spec.max_positional_length or parts.shape != tokens.shape:
            raise InputError(
                f"A sequence needs 1 to {spec.max_positional_length} ids and as many segments, "
                f"not {len(tokens)} and {len(parts)}."
            )
        ranges = (
            ("id", tokens, spec.vocab_length),
            ("segment", parts, max(1, spec.segment_types)),
            ("masked position", positions, len(tokens)),
        )
        for what, values, limit in ranges:
            if len(outside := values[(values < 0) | (values >= limit)]):
                raise InputError(f"The {what} {outside[0]} is outside this model's range of 0 to {limit - 1}.")
        batch = collate([Example(tokens, parts, masked=positions)])
        return self.infer(batch) | (self.infer(batch, self._encoder) if spec.head == EMBEDDER else {})

    @cached_property
    def _encoder(self) -> Session:
        """An embedding model without its head, which gives each token's `hidden` state."""
        options, _, model = open_model(self.options.replace(**self._flags), serving=True)
        self._checksum_of(model.weights, self._checksum)
        return open_session(runtime_of(options), dataclasses.replace(model.spec, head=NO_HEAD), model.weights)

    def infer(self, batch: Batch, session: Session | None = None) -> Logits:
        logits = (session or self.session).infer(batch)
        check_finite(logits.values(), self._checkpoint.source)
        return logits

    def checked(self, examples: Dataset) -> Dataset:
        """With ids that the model has."""
        return CheckedIds.of(examples, self.spec, self.tokenizer, self.options)

    def _forward(self, examples: Dataset) -> Outputs:
        return in_batches(self.infer, self.checked(examples), self.options.update_size * self.session.batches_at_once)


def _checked_count(count: int | None, name: str) -> int | None:
    if count is not None and (not isinstance(count, int | np.integer) or count < 1):
        raise InputError(f"{name} must be a whole number of at least 1, not {count!r}.")
    return count


def _warn_of_cuts(is_cut: Sequence[bool], length: int) -> None:
    if rows := [row for row, cut in enumerate(is_cut) if cut]:
        log.warning(f"{len(rows):,} of {len(is_cut):,} texts are cut to --sequence-length {length}: {some_of(rows)}.")


def reopen(preset: Values, flags: Values, checksum: str) -> Model:
    """Pickles name this function, so it keeps its name and its place."""
    return Model(resolve_options(flags, [preset]), checksum)
