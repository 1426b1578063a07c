"""Labels and splits from a table beside the images: `metadata.csv`, `metadata.jsonl`, or StyleGAN's `dataset.json`."""

import csv
import dataclasses
import io
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from ddpm.errors import UserError

NAMES = ("metadata.csv", "metadata.jsonl", "dataset.json")
FILE_COLUMNS = ("file_name", "filename", "file", "path", "image")
LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category")
SPLIT_COLUMNS = ("split", "subset", "partition", "set")
CAPTION_COLUMNS = ("text", "caption", "prompt", "description", "")
# A column with another name is taken for classes only if its values repeat, once it has more rows than this.
FEW_ROWS = 10


def is_table(path: str) -> bool:
    return posixpath.basename(path).lower() in NAMES


def key(path: str) -> str:
    """One spelling of a relative path, whichever system wrote it."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.strip().replace("\\", "/")))


@dataclasses.dataclass
class Tables:
    """What a source's tables say about each file, by its `key` from the source's root."""

    labels: dict[str, str] = dataclasses.field(default_factory=dict)
    splits: dict[str, str] = dataclasses.field(default_factory=dict)
    has_label_column: bool = False
    """If not, `labels` are from a column of another name, and class folders count for more."""
    problem: str | None = None

    def add(self, path: str, content: bytes) -> None:
        try:
            self._add_rows(posixpath.dirname(path), _rows(path, content.decode("utf-8-sig")))
        except (ValueError, TypeError, AttributeError, csv.Error) as error:
            why = (
                "it is not UTF-8; in a spreadsheet, save it as CSV UTF-8" if isinstance(error, UnicodeError) else error
            )
            self.problem, self.has_label_column = f"{path!r} can't be used: {str(why)[:200]}", True
            header = content.replace(b"\0", b"").partition(b"\n")[0].decode("latin-1").lower()
            if set(re.findall(r"\w+", header)) & set(SPLIT_COLUMNS):  # going on would train on the held-out images
                raise UserError(f"The table {self.problem}. Mend it, as it says which images are held out.") from None

    def _add_rows(self, folder: str, rows: list[dict[str, Any]]) -> None:
        columns = list(dict.fromkeys(name for row in rows for name in row))
        file, label, split = (_first(names, columns) for names in (FILE_COLUMNS, LABEL_COLUMNS, SPLIT_COLUMNS))
        others = [name for name in columns if name not in (file, split, *CAPTION_COLUMNS)]
        if file is None and (label or split):
            raise ValueError(f"it needs a column called file_name, and has {', '.join(map(repr, columns[:8]))}")
        if file and label:
            self.has_label_column = True
        elif (
            file
            and len(others) == 1
            and len({str(row.get(others[0])) for row in rows}) <= max(FEW_ROWS, len(rows) // 2)
        ):
            label = others[0]
        elif others:
            self.problem = f"no column of the table is called label; it has {', '.join(map(repr, columns[:8]))}"
        for row in (row for row in rows if file and row.get(file)):
            name = row[str(file)].strip()
            for kind, column, found in (("labels", label, self.labels), ("splits", split, self.splits)):
                if isinstance(cell := row.get(str(column)), list | dict):
                    raise ValueError(f"{name!r} has several {kind}, not one")
                value = "" if cell is None else re.sub(r"^(\d+)\.0+$", r"\1", str(cell).strip())
                if value and found.setdefault(key(posixpath.join(folder, name)), value) != value:
                    raise ValueError(f"{name!r} has two different {kind}")


def _first(names: Iterable[str], columns: list[str]) -> str | None:
    return next((name for name in names if name in columns), None)


def _rows(path: str, text: str) -> list[dict[str, Any]]:
    table: Iterable[dict[Any, Any]]
    if path.lower().endswith(".json"):
        pairs = json.loads(text).get("labels")  # other programs use this file's name for other things
        table = [{"file_name": name, "label": label} for name, label in pairs] if isinstance(pairs, list) else []
    elif path.lower().endswith(".jsonl"):
        table = [json.loads(line) for line in text.split("\n") if line.strip()]
    else:
        text = text.partition("\n")[2] if text.startswith("sep=") else text
        delimiter = max(",;\t", key=text.partition("\n")[0].count)  # spreadsheets choose it by their locale
        table = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = []
    for row in table:
        if any(row.get(None, ())):
            raise ValueError(f"the row of {next(iter(row.values()))!r} has too many fields; quote any with a comma")
        rows.append({name.strip().lower().replace(" ", "_"): value for name, value in row.items() if name is not None})
    return rows
