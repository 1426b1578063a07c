"""CIFAR-10 and CIFAR-100 as their authors publish them (Krizhevsky 2009), in the Python or the binary version."""

import io
import pickle
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ddpm.data.source import check_split, damaged

BATCHES = {"train": re.compile(r"(data_batch_\d|train)(\.bin)?"), "test": re.compile(r"(test_batch|test)(\.bin)?")}
CLASS_NAMES = ("batches.meta", "batches.meta.txt", "meta", "fine_label_names.txt")
IMAGE_BYTES = 3 * 32 * 32


class _Inert:
    """Stands in for every class and function that a pickle names, and only keeps what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.state = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert


def is_cifar(names: Collection[str]) -> bool:
    return any(name in names for name in CLASS_NAMES) and any(map(BATCHES["train"].fullmatch, names))


def read(source: str, split: str, files: Mapping[str, Callable[[], bytes]]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """NHWC images, their labels and the classes' names. CIFAR-100 gives its fine labels."""
    check_split(source, split, [name for name, pattern in BATCHES.items() if any(map(pattern.fullmatch, files))])
    meta = next(name for name in CLASS_NAMES if name in files)
    contents = {name: get() for name, get in files.items() if name == meta or BATCHES[split].fullmatch(name)}
    try:
        about = contents.pop(meta)
        names = about.split() if meta.endswith(".txt") else _field(_unpickled(about), "label_names")
        images, labels = zip(*(_batch(name, content) for name, content in sorted(contents.items())), strict=True)
        pixels = np.concatenate(images).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return pixels, np.concatenate(labels), [_text(name) for name in names]
    except (pickle.UnpicklingError, EOFError, ValueError, TypeError, KeyError, AttributeError, StopIteration) as error:
        raise damaged(source, error) from None


def _batch(name: str, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    if name.endswith(".bin"):
        rows = np.frombuffer(content, np.uint8).reshape(-1, IMAGE_BYTES + (1 if "batch" in name else 2))
        return rows[:, -IMAGE_BYTES:], rows[:, -IMAGE_BYTES - 1].astype(int)
    batch = _unpickled(content)
    labels = np.array(_field(batch, "labels"), int)
    raw = next(part for part in batch["data"].state if isinstance(part, bytes | bytearray) and len(part) > 1)
    return np.frombuffer(raw, np.uint8).reshape(len(labels), IMAGE_BYTES), labels


def _unpickled(content: bytes) -> dict[str, Any]:
    return {_text(name): value for name, value in _Unpickler(io.BytesIO(content), encoding="bytes").load().items()}


def _field(fields: Mapping[str, Any], name: str) -> Any:
    return fields[name if name in fields else f"fine_{name}"]


def _text(name: bytes | str) -> str:
    return name.decode() if isinstance(name, bytes) else name
