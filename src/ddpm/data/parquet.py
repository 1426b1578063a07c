"""Parquet files with a column of encoded images, as Hugging Face's datasets writes them."""

import contextlib
import functools
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from ddpm.data import splits
from ddpm.data.shards import choose_shards
from ddpm.data.source import Blocks, Chunk, Encoded, Source, damaged, decode_all
from ddpm.data.tables import SPLIT_COLUMNS
from ddpm.data.targets import Target
from ddpm.errors import UserError
from ddpm.io import files

IMAGE_COLUMNS, LABEL_COLUMNS = ("image", "img"), ("label", "labels", "fine_label", "class")


class ParquetSource(Source):
    def __init__(self, name: str, split: str, paths: Sequence[str], validation: str | None = None) -> None:
        super().__init__(name, split)
        self.paths = choose_shards(self, paths, validation)

    def fingerprint(self) -> Any:
        return [(path, files.version(path)) for path in self.paths]

    def read(self, target: Target) -> Iterator[Chunk]:
        blocks = self.blocks()
        examples = (example for at in range(len(blocks.counts)) for example in blocks.read(at))
        labelled = (each._replace(label=label) for each, label in zip(examples, self._labels, strict=True))
        yield from decode_all(labelled, target)

    def blocks(self) -> Blocks:
        """A block is a row group."""
        if None in self._labels and self.classes:
            self.no_labels = f"row {self._labels.index(None):,} has no class"
        labels = np.array(self._labels) if self.classes and not self.no_labels else None
        total = sum(files.version(path)[0] for path in self.paths)
        return Blocks(np.array([len(rows) for *_, rows in self._groups], int), total, self._read_group, lambda: labels)

    @functools.cached_property
    def _groups(self) -> list[tuple[str, int, list[int]]]:
        """Each row group's file, its number there, and those of its rows that are in the split."""
        groups, is_chosen = [], iter(self._is_chosen)
        for path in self.paths:
            with _opened(path) as file:
                sizes = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
            groups += [(path, at, [row for row in range(size) if next(is_chosen)]) for at, size in enumerate(sizes)]
        return [group for group in groups if group[2]]

    @functools.cached_property
    def _is_chosen(self) -> list[bool]:
        marks = [None if mark is None else str(mark) for mark in self._whole_column(SPLIT_COLUMNS)]
        if not (marked := splits.select_marked(self.name, self.split, marks)):
            return [True] * len(marks)
        self.has_splits, self.left_out = True, [*self.left_out, *marked[1]]
        return marked[0]

    def _whole_column(self, names: Sequence[str | None]) -> list[Any]:
        """The first of these that each file has, or else None for its rows."""
        values: list[Any] = []
        for path in self.paths:
            with _opened(path) as file:
                name = next((name for name in names if name in file.schema_arrow.names), None)
                values += file.read([name])[name].to_pylist() if name else [None] * file.metadata.num_rows
        return values

    @functools.cached_property
    def _columns(self) -> tuple[str, str | None, list[str]]:
        """That of the images, that of the labels, and the names of the labels if they are numbers."""
        with _opened(self.paths[0]) as file:
            schema = file.schema_arrow
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        images = [field.name for field in schema if "binary" in str(field.type) and "list" not in str(field.type)]
        images = [name for name in IMAGE_COLUMNS if name in images][:1] or images
        if len(images) != 1:
            raise UserError(
                f"'{self.paths[0]}' has no column of encoded images, or several; its columns are {schema.names[:12]}. "
                "Call the one that you mean 'image'."
            )
        named = [name for name, kind in features.items() if isinstance(kind, dict) and "names" in kind]
        simple = [
            field.name for field in schema if pyarrow.types.is_integer(field.type) or "string" in str(field.type)[:12]
        ]
        label = next((name for name in [*LABEL_COLUMNS, *named[: len(named) == 1]] if name in simple), None)
        return images[0], label, features[label]["names"] if label in named else []

    @functools.cached_property
    def _labels(self) -> list[int | None]:
        _, column, names = self._columns
        self.count = sum(len(rows) for *_, rows in self._groups)
        values = list(itertools.compress(self._whole_column([column]), self._is_chosen))
        self.classes = names or sorted({str(value) for value in values if value not in (None, -1)})
        places = {at if names else name: at for at, name in enumerate(self.classes)}
        labels = [places.get(value if names else str(value)) for value in values]
        self.classes = self.classes if set(labels) - {None} else ()
        return labels

    def _read_group(self, number: int) -> list[Encoded]:
        (path, at, rows), column = self._groups[number], self._columns[0]
        with _opened(path) as file:
            cells = file.read_row_group(at, [column], use_threads=False)[column].to_pylist()
        contents = {i: (cells[i]["bytes"] if isinstance(cells[i], dict) else cells[i]) or b"" for i in rows}
        name = f"{path.rpartition('/')[2]}, group {at}, row"
        return [Encoded(f"{name} {i}", functools.partial(io.BytesIO, c), size=len(c)) for i, c in contents.items()]


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        with files.opened(path) as file:
            yield pyarrow.parquet.ParquetFile(file)
    except (pyarrow.ArrowInvalid, KeyError) as error:
        raise damaged(path, error) from None
    except OSError as error:
        raise (error if error.errno else damaged(path, error)) from None  # pyarrow's own have no number
