"""briskbert: a fast, repeatable BERT trainer."""

import os
from typing import TYPE_CHECKING, Any

from briskbert.base.errors import InputError
from briskbert.base.version import __version__

__all__ = ["InputError", "__version__", "load"]

if TYPE_CHECKING:
    from briskbert.job.predictor import Predictor


def load(model: "str | os.PathLike[str]", **options: Any) -> "Predictor":
    """A model that is ready to predict, from anything that `--init-from` takes. `options` are a preset's keys."""
    from briskbert.config.resolve import make_options
    from briskbert.job.predictor import Predictor

    options |= {"init_from": os.fspath(model), "inference": True}
    return Predictor(make_options(**options))
