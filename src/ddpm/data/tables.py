"""Labels from a table beside the images: `metadata.csv`, `metadata.jsonl`, or StyleGAN's `dataset.json`."""

import csv
import io
import json
import posixpath
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from ddpm.errors import first_line

NAMES = ("metadata.csv", "metadata.jsonl", "dataset.json")
FILE_COLUMNS = ("file_name", "filename", "file", "path", "image")
LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category")
CAPTION_COLUMNS = ("text", "caption", "prompt", "description", "")


class BadTable(Exception):
    pass


def is_table(path: str) -> bool:
    return posixpath.basename(path).lower() in NAMES


def key(path: str) -> str:
    """One spelling of a relative path, whichever system wrote it."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.strip().replace("\\", "/")))


def read_labels(path: str, content: bytes) -> dict[str, str]:
    """Each file's class, by its `key` from the source's root. It is empty if the table has no classes."""
    try:
        text = content.decode("utf-8-sig")
        if path.lower().endswith(".json"):
            pairs = json.loads(text).get("labels") or []
        elif path.lower().endswith(".jsonl"):
            pairs = _pairs([json.loads(line) for line in text.split("\n") if line.strip()])
        else:
            text = text.partition("\n")[2] if text.startswith("sep=") else text
            delimiter = max(",;\t", key=text.partition("\n")[0].count)  # spreadsheets choose it by their locale
            pairs = _pairs(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True))
        labels: dict[str, str] = {}
        for name, label in pairs:
            if isinstance(label, list | dict):
                raise ValueError(f"{name!r} has several labels, not one class")
            label = "" if label is None else str(label).strip()
            if (
                name
                and label
                and labels.setdefault(key(posixpath.join(posixpath.dirname(path), name.strip())), label) != label
            ):
                raise ValueError(f"{name!r} has two different labels")
    except UnicodeDecodeError:
        raise BadTable(f"{path!r} is not UTF-8; in a spreadsheet, save it as CSV UTF-8") from None
    except (ValueError, TypeError, AttributeError, csv.Error) as error:
        raise BadTable(f"{path!r} can't be used: {first_line(error)}") from None
    return labels


def _pairs(table: Iterable[Mapping[Any, Any]]) -> list[tuple[Any, Any]]:
    rows = []
    for row in table:
        if any(row.get(None, ())):
            raise ValueError(f"the row of {next(iter(row.values()))!r} has too many fields; quote any with a comma")
        rows.append({name.strip().lower().replace(" ", "_"): value for name, value in row.items() if name is not None})
    columns = list(dict.fromkeys(name for row in rows for name in row))
    file = next((name for name in FILE_COLUMNS if name in columns), None)
    others = [name for name in columns if name != file and name not in CAPTION_COLUMNS]
    label = next((name for name in LABEL_COLUMNS if name in others), others[0] if len(others) == 1 else None)
    if not others:
        return []
    if file is None or label is None:
        raise ValueError(f"it needs the columns file_name and label, and has {', '.join(map(repr, columns[:8]))}")
    return [(row.get(file), row.get(label)) for row in rows]
