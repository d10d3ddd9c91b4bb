"""The negatives that a run mined. Its folder keeps them, as a resumed run no longer has the model that found them."""

from pathlib import Path

from briskbert.base.ownership import json_object, write_owned_json
from briskbert.config.catalog import Values
from briskbert.data.retrieval.mining import Negatives

NEGATIVES_FILE = "negatives.json"


def write_negatives(folder: Path, negatives: Negatives) -> None:
    write_owned_json(folder, NEGATIVES_FILE, {"format_version": 1, "negatives": negatives})


def negatives_of_run(folder: Path) -> Values:
    """In a form that can be sent to the machines that do not see the run folder. Without them, it mines again."""
    rows = json_object(folder / NEGATIVES_FILE).get("negatives")
    are_lists = isinstance(rows, list) and all(isinstance(ids, list) for ids in rows)
    return {NEGATIVES_FILE: [list(map(str, ids)) for ids in rows]} if rows and are_lists else {}
