"""briskbert: a fast, repeatable BERT trainer."""

import os
from typing import TYPE_CHECKING, Any

from briskbert.base.errors import InputError, RunError, needing_full_install
from briskbert.base.version import __version__

__all__ = ["InputError", "RunError", "__version__", "load", "train"]
_OF_THE_COMMAND = {"documents", "id_column", "one_row_per", "output", "redact", "top"}

if TYPE_CHECKING:
    from briskbert.serve.model import Model


def load(model: "str | os.PathLike[str]", **options: Any) -> "Model":
    """A model that is ready to predict, from anything that `--init-from` takes. `options` are a preset's keys."""
    from briskbert.config.checks import note_idle
    from briskbert.config.resolve import make_options
    from briskbert.serve.model import Model
    from briskbert.serve.processors import idle_keys

    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise InputError(f"{repr(model)[:60]} names no model. Give a run folder, a checkpoint or a hub name.")
    if flags := sorted(options.keys() & _OF_THE_COMMAND):
        raise InputError(f"{flags[0]!r} is a flag of the `predict` command, and no option of a model. Leave it out.")
    options |= {"init_from": os.fspath(model), "inference": True}
    loaded = Model(make_options(**options))
    note_idle(sorted(idle_keys({key for key in options if options[key] is not None}, loaded.spec.head)))
    return loaded


def train(config: "str | os.PathLike[str] | None" = None, **options: Any) -> dict[str, Any]:
    """Train as the command line would, and give the run's summary. `options` are a preset's keys.

    `input_files` and `validation_files` may also be a DataFrame, or a list of rows.
    """
    with needing_full_install("Training"):
        from briskbert.training import api

    if not isinstance(config, str | os.PathLike | None):
        raise InputError(f"{repr(config)[:60]} names no preset. Give its name or path, and options as keywords.")
    return api.train(None if config is None else os.fspath(config), options)
