"""The models of one server, what each can do, and which one a request means."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import PurePath

from briskbert.base.errors import InputError, some_of
from briskbert.serve.model import Model
from briskbert.serve.requests import Request
from briskbert.serve.zero_shot import Candidates
from briskbert.server.metrics import ModelMetrics
from briskbert.server.refusal import Refusal
from briskbert.spec.heads import CLASSIFIER, EMBEDDER, LABEL, REGRESSOR, RERANKING, SPAN


class Ability(Enum):
    ANSWER = "answer"  # Every model can.
    EMBED = "embed texts"
    CLASSIFY = "classify texts"
    RANK = "rank passages"
    ZERO_SHOT = "judge candidate labels"


def named_sources(entries: Sequence[str]) -> dict[str, str]:
    """From each model's name to its source. An entry is `NAME=SOURCE`, or a source that gives its own name.

    A name is shown to clients, so an absolute path goes by its last folder alone.
    """
    named: dict[str, str] = {}
    for entry in entries:
        name, equals, source = entry.partition("=")
        if not equals or name.startswith((".", "/", "~")) or os.path.exists(entry):
            path, source = PurePath(entry), entry
            name = path.name if entry.startswith(("..", "/", "~")) else str(path)
        if not name.strip(".") or not source:
            raise InputError(f"--init-from {entry!r}: this gives no name or no model. Write it as NAME=MODEL.")
        if name.casefold() in map(str.casefold, named):
            raise InputError(f"--init-from: two models are called {name}. Give each a name of its own, as NAME=MODEL.")
        named[name] = source
    return named


def _is_accepted(ask: Callable[[], object]) -> bool:
    try:
        ask()
    except InputError:
        return False
    return True


class Served:
    """A model under its name."""

    def __init__(self, name: str, source: str, model: Model) -> None:
        model.check_ready()
        assert model.tokenizer is not None
        self.name, self.source, self.model, self.tokenizer = name, source, model, model.tokenizer
        self.head, self.created, self.metrics = model.spec.head, int(time.time()), ModelMetrics(name)
        is_reranker = model.options.run.task == RERANKING  # Its head is a regressor's.
        self.task, self.purpose = (RERANKING, "reranking") if is_reranker else (self.head.task, self.head.purpose)
        has = {Ability.EMBED: self.head == EMBEDDER, Ability.CLASSIFY: LABEL in self.head.outputs}
        has |= {Ability.ANSWER: True, Ability.RANK: self._can_rank()}
        has[Ability.ZERO_SHOT] = _is_accepted(lambda: model.zero_shot(Candidates(("a", "b"))))
        self.abilities = {ability for ability in has if has[ability]}
        # It is asked for this, if several models could do it and the request names none.
        self.main_ability = Ability.EMBED if self.head == EMBEDDER else Ability.CLASSIFY
        if self.head == REGRESSOR and Ability.RANK in self.abilities:
            self.main_ability = Ability.RANK

    def _can_rank(self) -> bool:
        """A classifier with a class called `positive` may well judge moods, so it must be known to read pairs."""
        is_named = self.model.options.fine_tuning.positive_label is not None
        if self.head == CLASSIFIER and not (is_named or self.model.processor.texts_per_request == 2):
            return False
        return _is_accepted(lambda: self.model.ranking("query", []))

    def warm_up(self) -> None:
        """The first client then waits for no compiler, and a model that cannot answer is refused at the start."""
        text = self.tokenizer.mask_token if self.model.spec.predicts_words else "a"
        self.model.answer([Request("0", (text,) * (self.model.processor.texts_per_request or 1))])

    def check_texts(self, request: Request) -> None:
        wanted = self.model.processor.texts_per_request
        if wanted not in (None, len(request.texts)):
            reads = "a question and its context" if self.head == SPAN else "pairs" if wanted == 2 else "single texts"
            given = "a pair" if wanted == 1 else "a single text"
            raise Refusal(422, f"{request.name} is {given}, but {self.name} reads {reads}. See /openapi.json.")


class Models:
    def __init__(self, served: Sequence[Served]) -> None:
        self.all = list(served)
        # A model also goes by the last part of its name and by its source, where no other does.
        others = [{PurePath(each.name).name.casefold(), each.source.rstrip("/").casefold()} for each in served]
        uses = Counter(name for names in others for name in names)
        self._by_name = {
            name: each for each, names in zip(served, others, strict=True) for name in names if uses[name] == 1
        }
        self._by_name |= {each.name.casefold(): each for each in served}

    def find(self, name: str) -> Served | None:
        return self._by_name.get(name.rstrip("/").casefold())

    def named(self, name: str) -> Served:
        """Another model's answer would look just as sound, so an unknown name is refused even if there is only one."""
        if found := self.find(name):
            return found
        raise Refusal(
            404,
            f"There is no model called {name[:100]!r} here, only {_listed(self.all)}. Ask for one of those, or start "
            "the server with --init-from NAME=MODEL.",
        )

    def chosen(self, ability: Ability, name: str | None, of_path: Served | None) -> Served:
        """The one that the body or the path names, or else the only one that is made for what is asked."""
        served = self.named(name) if name else of_path
        if of_path and served is not of_path:
            raise Refusal(400, f"The path names the model {of_path.name}, but the body names another. Keep one.")
        able = [each for each in self.all if ability in each.abilities]
        meant = [each for each in able if each.main_ability is ability] or able
        if served in able or (served is None and len(meant) == 1):
            return served or meant[0]
        if served is None and able:
            raise Refusal(400, f"Choose one of {_listed(able)}, in `model` or with the path /models/NAME.")
        subject = f"{served.name} is a model for {served.head.purpose}, and cannot" if served else "No model here can"
        advice = f"Ask {_listed(able)}." if able else "Use /answer, which every model has."
        if ability is Ability.RANK and any(each.head == CLASSIFIER for each in self.all):
            advice += " A classifier of pairs ranks if the server is started with --positive-label."
        raise Refusal(422, f"{subject} {ability.value}. {advice}")


def _listed(models: Sequence[Served]) -> str:
    return some_of([each.name for each in models], 20)
