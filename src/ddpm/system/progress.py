"""What the user sees while waiting. All of it goes to stderr."""

import sys
from typing import Any

from tqdm import tqdm


def bar(description: str, total: int | None, unit: str, delay: float = 2, **options: Any) -> tqdm:
    """A progress bar that stays hidden for quick work, and updates seldom when stderr is a log file."""
    terminal = sys.stderr.isatty()
    options["mininterval"] = 0.5 if terminal or "ipykernel" in sys.modules else 15
    options["position"] = None if terminal else 0  # only a terminal can move between stacked bars
    return tqdm(desc=description, total=total, unit=unit, delay=delay, dynamic_ncols=True, **options)


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def printable(name: str) -> str:
    """A file's or class's name, with anything that could act on a terminal escaped."""
    return name if name.isprintable() else repr(name)
