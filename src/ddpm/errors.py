"""The error that users are meant to read."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


class UserError(Exception):
    """A mistake in the user's input. The message names cause and remedy; the command line exits with 2."""


class NumericalError(ArithmeticError):
    """The model produced infinities or NaNs. The command line prints the message and exits with 1."""


def suggestion(wrong: str, valid: Iterable[str], prefix: str = "") -> str:
    """The nearest valid name as a question, or all of them when none is near. A `prefix` makes none nearer."""
    names = list(valid)
    nearest = difflib.get_close_matches(wrong, names, n=1, cutoff=0.65)
    return f"Did you mean '{prefix}{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """What a library's error says, short enough to quote in ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")


def check_whole(name: str, value: Any, lowest: int, highest: int) -> None:
    if not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
        raise UserError(f"{name} must be a whole number from {lowest} to {highest:,}, not {value!r}.")


def check_seed(seed: Any) -> None:
    check_whole("seed", seed, 0, 2**31 - 1)
