"""Prints docs/layouts.md: `make docs`."""

from collections.abc import Sequence

from briskbert.data.labels import layouts as labels
from briskbert.data.pairs import layouts as pairs
from briskbert.data.readers import squad
from briskbert.data.readers.layouts import Layout
from briskbert.data.retrieval import beir
from briskbert.data.tagging import layouts as tags

LAYOUTS: dict[str, Sequence[Layout]] = {
    **labels.LAYOUTS,
    "TAGGING": tags.LAYOUTS,
    "EMBEDDING": (*pairs.LAYOUTS, beir.LAYOUT),
    "RERANKING": (Layout("Those of `embedding`", "Any of them but texts alone"),),
    "SQUAD": squad.LAYOUTS,
}

_OPENING = """\
# Layouts

A task reads a file only in one of its layouts below. Any other is refused, or gets a question that names a flag.
[Tables](tables.md) says how a file becomes rows and columns. [Labels](labels.md), [Tagging](tagging.md) and
[Embeddings](embeddings.md) say what their cells may hold, and which tools' exports they read.

`make docs` prints this page from the lists that the readers use.

| Task | Layout | What the file holds |
|---|---|---|
"""


def layouts_page() -> str:
    rows = [(task.lower(), layout) for task, layouts in LAYOUTS.items() for layout in layouts]
    return _OPENING + "".join(f"| `{task}` | {each.name} | {each.shape.rstrip('.')}. |\n" for task, each in rows)


if __name__ == "__main__":
    print(layouts_page(), end="")
