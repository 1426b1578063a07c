"""The local folder for all that can be made again: decoded images, features, downloads and unfinished jobs."""

import contextlib
import hashlib
import json
import operator
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from ddpm import progress
from ddpm.errors import UserError


def path_for(kind: str, key: Any) -> Path:
    """Where in the cache the thing described by `key`, in JSON's types or NumPy's integers, belongs."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ddpm")
    folder = Path(os.environ.get("DDPM_CACHE") or default, kind).expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds copies of the user's images
    except OSError as error:
        raise UserError(f"Can't make the cache at {folder} ({error.strerror}). Set DDPM_CACHE to a folder.") from None
    return folder / hashlib.sha256(json.dumps(key, default=operator.index).encode()).hexdigest()[:32]


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """One process at a time makes a cache entry."""
    lock = filelock.FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        progress.say("Waiting for another ddpm process that is doing the same work")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def check_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"This needs {needed / 1e9:,.1f} GB in {folder}, which has {free / 1e9:,.1f} GB free. "
            "Set DDPM_CACHE to a folder on a larger disk."
        )
