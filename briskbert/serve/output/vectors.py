"""A NumPy file with a row of fp32 for each request. One without a text gets zeros."""

import io
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from briskbert.base.files import atomic, refuse_existing
from briskbert.serve.output.rows import Layout, Row, Writer
from briskbert.serve.processors.base import TRUNCATED

log = logging.getLogger(__name__)

_CUT_ROWS_TITLE = b"# briskbert: the rows, counted from 0, whose texts were not read to their end\n"


class Vectors(Writer):
    """An array has no place for `truncated`, so a list of those rows goes beside it, if there are any."""

    side_files = 1

    def __init__(self, path: Path, inputs: Sequence[Path]) -> None:
        super().__init__(path, inputs)
        self._cut_rows = path.with_name(f"{path.name}.{TRUNCATED}")
        self._refuse_foreign_list()

    def _refuse_foreign_list(self) -> None:
        if os.path.isfile(self._cut_rows):
            with open(self._cut_rows, "rb") as stream:
                if stream.read(len(_CUT_ROWS_TITLE)) == _CUT_ROWS_TITLE:
                    return
        refuse_existing(self._cut_rows, "--output")

    def head(self, layout: Layout) -> bytes:
        """NumPy leaves room in it for any number of rows."""
        stream, shape = io.BytesIO(), (layout.rows, self.width)
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": shape})
        return stream.getvalue()

    def fitted(self, row: Row) -> Row:
        return Row({}, row.answer)

    def encode(self, rows: Sequence[Row], before: Layout, layout: Layout) -> list[bytes]:
        vectors = np.array([row.answer["embedding"] or [0] * self.width for row in rows], "<f4")
        cut = (f"{number}\n" for number, row in enumerate(rows, before.rows) if row.answer.get(TRUNCATED))
        return [vectors.tobytes(), "".join(cut).encode()]

    def finish(self, files: Sequence[Path], layout: Layout, scratch: Path) -> bool:
        self._refuse_foreign_list()
        self._cut_rows.unlink(missing_ok=True)  # of an earlier array under this name
        if files[1].stat().st_size:
            with atomic(self._cut_rows) as listed, open(listed, "wb") as stream, open(files[1], "rb") as numbers:
                stream.write(_CUT_ROWS_TITLE)
                shutil.copyfileobj(numbers, stream)
            log.info(f"The rows whose texts were cut are listed in {self._cut_rows}.")
        return False
