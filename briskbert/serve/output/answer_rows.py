"""A request and its answer as rows of output: one row, one for each entity or piece, or one that is redacted."""

import logging
from dataclasses import dataclass, field
from typing import Any

from briskbert.data.readers.formats import Format
from briskbert.serve.output.redaction import Hidden, redacted
from briskbert.serve.output.rows import Row
from briskbert.serve.processors.base import PIECES, Answer
from briskbert.serve.requests import Request

log = logging.getLogger(__name__)

_NO_ENTITY = dict.fromkeys(("label", "text", "start", "end", "probability"))
_NO_PIECE = dict.fromkeys(("piece", "start", "end", "text", "embedding"))


@dataclass
class AnswerRows:
    by_entity: bool = False
    redacts: bool = False
    by_piece: bool = False
    _warnings: set[tuple[str, bool]] = field(default_factory=set)

    @property
    def _parts_texts(self) -> bool:
        return self.by_entity or self.by_piece

    def printed(self, request: Request, answer: Answer) -> list[dict[str, Any]]:
        """Lines of standard output, which have the id and none of the user's other columns."""
        start = {"id": request.id} | request.origin
        if self.by_entity:
            return [start | entity for entity in answer["entities"] or ()]
        if PIECES in answer:
            return [start | piece for piece in _pieces(answer)] or [start | _NO_PIECE]
        if self.redacts:
            text, answer = redacted(request.texts[0], answer)
            return [start | {"text": text} | answer]
        return [start | answer]

    def written(self, request: Request, answer: Answer, lists_ids: bool) -> list[Row]:
        cells, column, changed = self.cells(request), request.text_column, list[str]()
        if self.redacts:
            hidden = Hidden(request.texts[0], answer["entities"] or ())
            text, answer = redacted(request.texts[0], answer)
            if column is None or not _holds_its_text_once(request):
                cells, column = {"id": request.id, "text": text}, "text"
            changed = self._repeats(hidden, cells, column, request.place)
            cells = cells | dict.fromkeys(changed)
            if text.strip():
                cells, changed = cells | {column: text}, [column, *changed]
        if "id" not in cells and (lists_ids or (self._parts_texts and "id" not in map(str.casefold, cells))):
            cells = {"id": request.id} | cells
        if not (self.redacts or cells.get(column or "") == request.texts[-1]):
            column = None
        parts = (answer["entities"] or [_NO_ENTITY]) if self.by_entity else [answer]
        parts = (_pieces(answer) or [_NO_PIECE]) if self.by_piece else parts
        is_written = parts[0] is not _NO_ENTITY and parts[0] is not _NO_PIECE
        source = request.place, column, request.table, request.number, changed
        return [Row(cells, request.origin | part, *source, is_written) for part in parts]

    def cells(self, request: Request) -> dict[str, Any]:
        """Those of the user's that the output repeats. A long text would be repeated as often as it has parts."""
        cells = request.row
        if request.table and request.table.kind is Format.WORKBOOK:
            cells = {name: _as_shown(cell) for name, cell in cells.items()}
        return {key: cell for key, cell in cells.items() if key != request.text_column} if self._parts_texts else cells

    def _repeats(self, hidden: Hidden, cells: dict[str, Any], column: str, place: str) -> list[str]:
        """The other cells that must be emptied. An id stays, as it is the way back to the row."""
        repeats = []
        for name in (name for name in cells if name != column):
            if name.casefold() != "id" and hidden.is_repeated_in(cells[name]):
                repeats.append(name)
                self._warn_once(name, True, f"{place}: {name!r} repeats what --redact hides, so such cells are blank.")
            elif (name, False) not in self._warnings and hidden.is_named_in(cells[name]):
                advice = "It is copied as it is, so check that column before you share the file."
                self._warn_once(name, False, f"{place}: {name!r} names an entity that --redact hides. {advice}")
        if cells.keys() - {column, "id", *repeats}:
            self._warn_once(column, False, f"--redact looks for entities in the column {column!r} alone.")
        return repeats

    def _warn_once(self, column: str, is_emptied: bool, message: str) -> None:
        if (column, is_emptied) not in self._warnings:
            self._warnings.add((column, is_emptied))
            log.warning(message)


def _pieces(answer: Answer) -> list[dict[str, Any]]:
    others = {key: value for key, value in answer.items() if key != PIECES}
    return [{"piece": number} | piece | others for number, piece in enumerate(answer[PIECES] or ())]


def _holds_its_text_once(request: Request) -> bool:
    """Not if the text was made from another cell, or lies inside one, or if a tool's annotations may quote it."""
    table, column = request.table, request.text_column
    if table is None:
        return request.row.keys() == {column}
    return not table.tool and column in table.columns and (column in request.row or not request.texts[0])


def _as_shown(cell: Any) -> Any:
    """A workbook's reader gives an empty cell as a text and every number as a float, which the sheet does not show."""
    return None if cell == "" else int(cell) if type(cell) is float and cell % 1 == 0 and abs(cell) < 2**53 else cell
