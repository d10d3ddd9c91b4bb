"""Parquet. The columns of a Parquet input are copied from that file, so they keep their types to the last digit."""

import bisect
import datetime
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from briskbert.base.errors import InputError, import_extra
from briskbert.data.readers.formats import Format
from briskbert.serve.output.json_lines import record_of, typed_lines, typed_records
from briskbert.serve.output.rows import Layout, Row, Writer, as_text

_SOURCE = "briskbert:source"  # in the partial file: [which input, which of its rows from 0, the changed cells]
_GROUP_BYTES = 2**22
_NOT_COPIED = None, 0, ()
Records = list[dict[str, Any]]


class _NoOneType(Exception):
    """The column that it names has values of several kinds, as a sheet's may."""


class Parquet(Writer):
    def __init__(self, path: Path, inputs: Sequence[Path]) -> None:
        super().__init__(path, inputs)
        self._arrow = import_extra("pyarrow", "parquet", f"{path}: writing it")
        self._parquet = import_extra("pyarrow.parquet", "parquet", f"{path}: writing it")
        self._misfits = self._arrow.ArrowException, OverflowError, TypeError
        self._places = {file: at for at, file in enumerate(inputs)}
        self._stamps = list(map(_stamp, inputs))

    def encode(self, rows: Sequence[Row], before: Layout, layout: Layout) -> list[bytes]:
        return [typed_lines(record_of(row, layout) | self._source(row) for row in rows)]

    def _source(self, row: Row) -> dict[str, Any]:
        if row.table is None or row.table.kind is not Format.PARQUET:
            return {}
        return {_SOURCE: [self._places[row.table.path], row.number - 1, row.changed]}

    def finish(self, files: Sequence[Path], layout: Layout, scratch: Path) -> bool:
        """A type must fit every row, so the rows are read once for the types, and once more to write them."""
        as_texts = set[str]()
        while True:
            try:
                schema = self._schema(files[0], layout, as_texts)
                with open(scratch, "wb") as stream, self._parquet.ParquetWriter(stream, schema) as writer:
                    for columns, _ in self._groups(files[0], layout, as_texts):
                        arrays = [self._cast(columns[field.name], field) for field in schema]
                        writer.write_table(self._arrow.Table.from_arrays(arrays, schema=schema))
                return True
            except _NoOneType as error:
                as_texts.add(str(error))

    def _schema(self, kept: Path, layout: Layout, as_texts: set[str]) -> Any:
        """Adds to `as_texts` the columns that no type fits."""
        arrow, first = self._arrow, None
        types = {layout.header[at]: arrow.null() for at in layout.order}
        for number, (columns, source) in enumerate(self._groups(kept, layout, as_texts)):
            first = first if number else source
            for name, column in columns.items():
                if column.type != types[name]:
                    try:
                        types[name] = self._common(types[name], column.type)
                    except self._misfits:
                        as_texts.add(name)
        for key, kind in self._usual_types().items():  # so that a file without entities has the types of one with some
            if key in layout.names and types[layout.names[key]] in (arrow.null(), arrow.list_(arrow.null())):
                types[layout.names[key]] = kind
        schema = arrow.schema([(name, arrow.string() if name in as_texts else kind) for name, kind in types.items()])
        # The metadata holds pandas' index and types, and the class names of Hugging Face's data sets.
        return schema.with_metadata(first.metadata) if first and first.metadata else schema

    def _usual_types(self) -> dict[str, Any]:
        arrow = self._arrow
        text, offset, number = arrow.string(), arrow.int64(), arrow.float64()
        entity = {"label": text, "text": text, "start": offset, "end": offset, "probability": number}
        lists = {"entities": arrow.struct(entity), "labels": text}
        return entity | {"answer": text, "value": number} | {key: arrow.list_(kind) for key, kind in lists.items()}

    def _common(self, one: Any, other: Any) -> Any:
        arrow = self._arrow
        if {one, other} == {arrow.date32(), arrow.timestamp("us")}:
            return arrow.timestamp("us")
        both = arrow.unify_schemas([arrow.schema([("", kind)]) for kind in (one, other)], promote_options="permissive")
        self._parquet.ParquetWriter(arrow.BufferOutputStream(), both).close()  # it has no place for an empty object
        return both.field(0).type

    def _cast(self, column: Any, field: Any) -> Any:
        try:
            if column.type == field.type:
                return column
            if self._arrow.types.is_nested(field.type):  # objects with further keys, to which Arrow may not cast
                return self._arrow.array(column.to_pylist(), field.type)
            return column.cast(field.type)
        except self._misfits:
            raise _NoOneType(field.name) from None

    def _groups(self, kept: Path, layout: Layout, as_texts: set[str]) -> Iterator[tuple[dict[str, Any], Any]]:
        """The columns of some rows by name, and the schema of the Parquet input that they are from, if any."""
        records = typed_records(kept, layout)
        for place, its_records in itertools.groupby(records, lambda pair: pair[0].get(_SOURCE, _NOT_COPIED)[0]):
            source = None if place is None else self._open(place)
            for group in _in_groups(its_records):
                _, numbers, changes = zip(*(record.get(_SOURCE, _NOT_COPIED) for record in group), strict=True)
                changed = set().union(*changes)
                copied, columns = source.rows(numbers) if source else {}, {}
                for name, (is_ours, _) in zip(layout.header, layout.columns, strict=True):
                    if name in copied and not (is_ours or name in as_texts or name in changed):
                        columns[name] = copied[name]
                    elif self.width and name == layout.names.get("embedding"):
                        columns[name] = self._vectors([record.get(name) for record in group])
                    else:
                        columns[name] = self._array([record.get(name) for record in group], name, is_ours, as_texts)
                yield columns, source and source.schema

    def _open(self, place: int) -> "_Source":
        if _stamp(self.inputs[place]) != self._stamps[place]:
            raise InputError(f"{self.inputs[place]}: it changed while it was being answered.")
        return _Source(self._arrow, self._parquet.ParquetFile(self.inputs[place], pre_buffer=False, buffer_size=2**20))

    def _vectors(self, vectors: list[Any]) -> Any:
        """Of one size, as vector indexes want them. Some readers refuse a null there, so an empty text gets zeros."""
        kind = self._arrow.list_(self._arrow.float32(), self.width)
        return self._arrow.array([vector or [0.0] * self.width for vector in vectors], kind)

    def _array(self, values: list[Any], name: str, is_ours: bool, as_texts: set[str]) -> Any:
        kinds = set(map(type, values))
        if is_ours and (dict in kinds or name.endswith("masks")):  # their keys differ from row to row
            as_texts.add(name)
        if name not in as_texts:
            try:
                return self._arrow.array(_alike(values, kinds))
            except self._misfits:
                as_texts.add(name)
        return self._arrow.array([None if value is None else as_text(value) for value in values], self._arrow.string())


class _Source:
    """A Parquet file, which is read from its start to its end."""

    def __init__(self, arrow: Any, file: Any) -> None:
        self.schema, self._arrow = file.schema_arrow, arrow
        self._batches = file.iter_batches(batch_size=1024)
        self._start, self._batch = 0, next(self._batches)

    def rows(self, numbers: Sequence[int]) -> dict[str, Any]:
        """The columns of these rows. No number is below the one before it."""
        parts, done = [], 0
        while done < len(numbers):
            while numbers[done] >= self._start + len(self._batch):
                self._start, self._batch = self._start + len(self._batch), next(self._batches)
            end = bisect.bisect_left(numbers, self._start + len(self._batch), done)
            rows, done = [number - self._start for number in numbers[done:end]], end
            is_stretch = rows == list(range(rows[0], rows[-1] + 1))
            parts.append(self._batch.slice(rows[0], len(rows)) if is_stretch else self._batch.take(rows))
        table = self._arrow.Table.from_batches(parts)
        return dict(zip(table.column_names, table.columns, strict=True))


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _in_groups(records: Iterator[tuple[dict[str, Any], int]]) -> Iterator[Records]:
    group, total = Records(), 0
    for record, size in records:
        group.append(record)
        if (total := total + size) > _GROUP_BYTES:
            yield group
            group, total = [], 0
    if group:
        yield group


def _alike(values: list[Any], kinds: Collection[type]) -> list[Any]:
    """Arrow goes by the first value: after a date it would drop times, and after a float it would make true 1.0."""
    if bool in kinds and float in kinds:
        raise TypeError
    if datetime.date in kinds and datetime.datetime in kinds:
        midnight = datetime.time()
        return [datetime.datetime.combine(day, midnight) if type(day) is datetime.date else day for day in values]
    return values
