"""The local folder for all that can be made again: decoded images, features, downloads and unfinished jobs.

An entry is a file or folder named by a hash, with whatever lies beside it under the same stem. Each file is sealed with
its checksum, so that damage is noticed and the file made again.
"""

import collections
import contextlib
import hashlib
import json
import operator
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ddpm.errors import UserError
from ddpm.io import files
from ddpm.system import progress

# Downloads are left out: a machine may not be able to fetch them again.
EVICTED_KINDS = ("images", "features", "samples", "measurements", "indexes")
DEFAULT_LIMIT_GB = 20
ENTRY = re.compile(r"[0-9a-f]{32}(?=\.|$)")
READ_BYTES = 2**24


def path_for(kind: str, key: Any) -> Path:
    """Where in the cache the thing described by `key`, in JSON's types or NumPy's integers, belongs."""
    folder = _root() / kind
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds copies of the user's images
    except OSError as error:
        raise UserError(f"Can't make the cache at {folder} ({error.strerror}). Set DDPM_CACHE to a folder.") from None
    return folder / hashlib.sha256(json.dumps(key, default=operator.index).encode()).hexdigest()[:32]


@contextlib.contextmanager
def locked(entry: Path) -> Iterator[None]:
    """One process at a time makes or opens an entry. The lock file's time records the entry's last use."""
    lock = filelock.FileLock(entry.with_suffix(".lock"))
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        progress.say("Waiting for another ddpm process that is doing the same work")
        lock.acquire()
    try:
        yield
        os.utime(lock.lock_file, ns=(time.time_ns(),) * 2)
        _evict(spared=entry)
    finally:
        lock.release()


def seal(path: Path, checksum: int | None = None) -> None:
    """Record the file as it is now. A caller that knows its CRC-32 saves reading it."""
    version = files.version(str(path))
    record = {"version": version, "crc32": crc32(path, version[0]) if checksum is None else checksum}
    files.write(f"{path}.seal", json.dumps(record).encode())


def sealed_bytes(path: Path) -> int:
    """How long the file was when it was last sealed, or 0 if that much of it has changed or gone since."""
    try:
        record = json.loads(files.read(f"{path}.seal"))
        size, untouched = record["version"][0], tuple(record["version"]) == files.version(str(path))
        if not untouched and crc32(path, size) != record["crc32"]:
            progress.say(f"The cached file {path} is damaged. Making it again.")
            return 0
    except (FileNotFoundError, ValueError):
        return 0
    if not untouched and path.stat().st_size == size:
        seal(path, record["crc32"])  # it was only copied or touched, and need not be read each time
    return size


def crc32(path: Path, size: int) -> int:
    """Of the first `size` bytes."""
    checksum = 0
    with open(path, "rb") as file:
        for start in range(0, size, READ_BYTES):
            checksum = zlib.crc32(file.read(min(READ_BYTES, size - start)), checksum)
    return checksum


@contextlib.contextmanager
def intact(path: Path, make: Callable[[str], None]) -> Iterator[str]:
    """Yields the path of a file that `make` wrote, now or earlier. No other process removes it meanwhile."""
    with locked(path):
        if not is_intact(path):
            make(str(path))
            seal(path)
        yield str(path)


def is_intact(path: Path) -> bool:
    return 0 < sealed_bytes(path) == path.stat().st_size


def remove(entry: Path) -> bool:
    """Delete an entry unless it is locked. A job that is reading it holds its file open, and is not disturbed."""
    lock = filelock.FileLock(entry.with_suffix(".lock"))
    try:
        with lock.acquire(timeout=0):
            for path in sorted(entry.parent.glob(f"{entry.stem}*"), key=lambda path: path.suffix == ".lock"):
                files.remove(str(path))
    except filelock.Timeout:
        return False
    return True


def check_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"This needs {needed / 1e9:,.1f} GB in {folder}, which has {free / 1e9:,.1f} GB free. "
            "Set DDPM_CACHE to a folder on a larger disk."
        )


def has_room_for(size: int) -> bool:
    return size <= min(_limit(0), 0.9 * shutil.disk_usage(path_for("images", None).parent).free)


def _root() -> Path:
    return Path(
        os.environ.get("DDPM_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ddpm")
    ).expanduser()


def _evict(spared: Path) -> None:
    """Remove the least recently used entries until the rest fit. The largest, the costliest to make, is not counted."""
    sizes: collections.Counter[Path] = collections.Counter()
    last_used: dict[Path, float] = {}
    for path in (path for kind in EVICTED_KINDS for path in (_root() / kind).glob("*")):
        if stem := ENTRY.match(path.name):
            entry = path.with_name(stem[0])
            with contextlib.suppress(FileNotFoundError):  # another process has just removed it
                last_used[entry] = max(last_used.get(entry, 0), path.stat().st_mtime)
                sizes[entry] += sum(part.stat().st_size for part in (path.iterdir() if path.is_dir() else [path]))
    largest = sizes.pop(max(sizes, key=sizes.__getitem__)) if sizes else 0
    excess = sizes.total() - _limit(largest)
    for entry in sorted(sizes, key=last_used.__getitem__):
        if excess > 0 and entry.stem != spared.stem and remove(entry):
            excess -= sizes[entry]


def _limit(largest: int) -> float:
    """In bytes. By default it grows with a huge data set, whose features must fit too."""
    setting = os.environ.get("DDPM_CACHE_GB")
    try:
        return float(setting) * 1e9 if setting else max(DEFAULT_LIMIT_GB * 1e9, largest / 10)
    except ValueError:
        raise UserError(f"DDPM_CACHE_GB is '{setting}'. Set it to a number of gigabytes, such as 50.") from None
