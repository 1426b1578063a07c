"""Tensors that depend only on weights, computed once for a stretch of inference instead of at every call."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

_active: contextvars.ContextVar["DerivedWeights | None"] = contextvars.ContextVar("derived_weights", default=None)


class DerivedWeights:
    """Graphs traced inside `in_use` read its variables. Call `refresh` whenever the weights may have changed."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[tf.Variable, Callable[[], tf.Tensor]]] = {}
        self._held = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def get(self, name: str, compute: Callable[[], tf.Tensor]) -> tf.Tensor:
        if name not in self._entries:
            # Another thread is outside the trace, which would otherwise run twice and allow no new variable later.
            with ThreadPoolExecutor(1) as outside:
                self._entries[name] = outside.submit(lambda: tf.Variable(compute(), trainable=False)).result(), compute
        return tf.convert_to_tensor(self._entries[name][0])

    def refresh(self) -> None:
        for variable, compute in () if self._held else self._entries.values():
            variable.assign(compute())

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A promise that the weights stay as they are, so that only one refresh is needed."""
        self.refresh()
        self._held = True
        try:
            yield
        finally:
            self._held = False


def active() -> DerivedWeights | None:
    return _active.get()
