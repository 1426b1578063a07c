"""The errors that users are meant to read."""

import difflib
import numbers
from collections.abc import Callable, Iterable
from typing import Any


def named(name: str) -> str:
    """Marks an option or a dotted setting in a `UserError`'s message, which each interface spells its own way."""
    return f"\0{name}\0"


class _Options:
    def __getattr__(self, name: str) -> str:
        return named(name)


option = _Options()
"""`option.out` is short for `named("out")`. Options have their Python names."""


class UserError(Exception):
    """A mistake in the user's input. The message names cause and remedy; the command line exits with 2."""

    def spelt(self, spell: Callable[[str], str | None]) -> str:
        """The message, with each marked name as `spell` gives it or, if that is None, as Python has it."""
        parts = super().__str__().split("\0")
        parts[1::2] = [spell(name) or (name if "." in name else f"`{name}`") for name in parts[1::2]]
        return "".join(parts)

    def __str__(self) -> str:
        return self.spelt(lambda _: None)


class StopTraining(Exception):
    """A callback raises this to end the run early. The run is saved, and `ddpm.train` returns its model."""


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
        raise UserError(f"{named(name)} must be a whole number from {lowest} to {highest:,}, not {value!r}.")


def check_seed(seed: Any) -> None:
    check_whole("seed", seed, 0, 2**31 - 1)
