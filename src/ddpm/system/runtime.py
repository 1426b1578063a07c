"""Loading TensorFlow with the settings that it only reads while it loads."""

import atexit
import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator

from ddpm.errors import UserError


def own_the_process() -> None:
    """Settings that suit a command, and that a library must leave alone. Those that the user made stand."""
    # Importing and tracing make millions of objects that live to the end. Looking them over takes a second and more.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or a trainer leaves none for `sample` beside it
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
        logging.disable(logging.WARNING)


@contextlib.contextmanager
def quiet_logging() -> Iterator[None]:
    """For libraries that chatter. absl would also give the root logger a handler, if it found none."""
    placeholder, logger = logging.NullHandler(), logging.getLogger("tensorflow")
    level = logger.level
    logging.root.addHandler(placeholder)
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        logging.root.removeHandler(placeholder)


def on_this_machine() -> contextlib.AbstractContextManager:
    """On a pod, TensorFlow sends operations to the first worker, which has neither our files nor our Python."""
    return importlib.import_module("tensorflow").device(None)


def load_tensorflow() -> None:
    """Import TensorFlow and Keras, leaving the environment as it was."""
    if "keras" in sys.modules:
        if (backend := sys.modules["keras"].config.backend()) != "tensorflow":
            raise UserError(f"Keras is already loaded on {backend}. Restart Python with KERAS_BACKEND=tensorflow.")
        return
    # oneDNN is off by default on some CPUs, where it is 1.5x faster all the same.
    defaults = {"TF_ENABLE_ONEDNN_OPTS": "1"}
    # tensorflow-tpu would cache up to 160 GiB of gs:// in blocks of 512 MiB, and each small file would fill a block.
    defaults |= {"GCS_READ_CACHE_MAX_SIZE_MB": "0", "GCS_READ_CACHE_BLOCK_SIZE_MB": "8"}
    settings = {name: os.environ.get(name, value) for name, value in defaults.items()} | {"KERAS_BACKEND": "tensorflow"}
    # A TPU's plugin can abort while it loads, and its last words are the only clue.
    quiet = os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3" and "TF_PLUGGABLE_DEVICE_LIBRARY_PATH" not in os.environ
    with _environment(settings), _native_stderr_dropped() if quiet else contextlib.nullcontext():
        importlib.import_module("tensorflow")
        importlib.import_module("keras")


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _native_stderr_dropped() -> Iterator[None]:
    """TensorFlow's libraries log while they load, before they read the log level."""
    saved = os.dup(2)
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
