"""Files on local disk or at any `tf.io.gfile` URL.

Local paths bypass gfile, which can't sync, rounds times to seconds, rejects names that aren't UTF-8, and
would make a mistyped path wait for TensorFlow to load.
"""

import contextlib
import errno
import glob
import importlib
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from ddpm.errors import UserError, first_line
from ddpm.system.runtime import load_tensorflow

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"
# An account may have rights to a bucket's objects, and none to ask about the bucket itself.
OBJECT_STORE, BUCKET = "gs://", re.compile(r"gs://[^/]+/?")


def normalise(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"Give a path, not an object of type {type(path).__name__}.")
    text = os.path.expanduser(os.fspath(path))
    return text.rstrip("/") or text


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(path)


def resolved(path: str) -> str:
    """The path with every link followed."""
    return path if is_remote(path) else os.path.realpath(path)


def real(path: str) -> str:
    """One spelling for each place, for comparing paths."""
    return resolved(path.removeprefix("file://"))


def contains(outer: str, inner: str) -> bool:
    """Whether `inner` is `outer` or lies inside it, however the two are spelt. `inner` need not exist."""
    outer, inner = real(outer), real(inner)
    if is_remote(outer) or is_remote(inner) or not os.path.exists(outer):
        return f"{inner}/".startswith(f"{outer}/")
    # Comparing the files themselves also sees through second mounts and file systems that ignore case.
    return any(place.exists() and place.samefile(outer) for place in (Path(inner), *Path(inner).parents))


@contextlib.contextmanager
def _gfile(path: str) -> Iterator[Any]:
    """`tf.io.gfile`, raising what local files raise."""
    load_tensorflow()
    tf = importlib.import_module("tensorflow")
    try:
        yield tf.io.gfile
    except tf.errors.UnimplementedError:
        raise UserError(f"TensorFlow has no file system for '{path}'. Give a local path or a gs:// URL.") from None
    except tf.errors.NotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, first_line(error), path) from None
    except tf.errors.OpError as error:
        raise OSError(errno.EIO, first_line(error), path) from None


def _remote(operation: str, path: str, *arguments: Any) -> Any:
    with _gfile(path) as gfile:
        return getattr(gfile, operation)(path, *arguments)


class Status(NamedTuple):
    kind: Literal["folder", "file", "special", "missing"]
    version: tuple[int, ...] = ()
    """The size, then other numbers that change when the file does."""


def status(path: str) -> Status:
    """Unlike `gfile.isdir`, this doesn't take a failed request for a missing folder."""
    if BUCKET.fullmatch(path):
        return Status("folder")
    try:
        if is_remote(path):
            remote = _remote("stat", path)
            return Status("folder") if remote.is_directory else Status("file", (remote.length, remote.mtime_nsec))
        local = os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return Status("missing")
    if stat.S_ISREG(local.st_mode):
        return Status("file", (local.st_size, local.st_mtime_ns, local.st_ctime_ns))
    return Status("folder" if stat.S_ISDIR(local.st_mode) else "special")


def exists(path: str) -> bool:
    return status(path).kind != "missing"


def is_folder(path: str) -> bool:
    return status(path).kind == "folder"


def version(path: str) -> tuple[int, ...]:
    return status(path).version


def names_in(folder: str) -> list[str]:
    """Sorted, and empty if there is no such folder."""
    if not is_folder(folder):
        return []
    return sorted(
        name.rstrip("/") for name in (_remote("listdir", folder) if is_remote(folder) else os.listdir(folder))
    )


def walk(folder: str) -> Iterator[str]:
    """Every file under the folder, as a relative path."""
    for name in names_in(folder):
        inner = os.path.join(folder, name)
        yield from (f"{name}/{rest}" for rest in walk(inner)) if is_folder(inner) else [name]


def matching(pattern: str) -> list[str]:
    return sorted(_remote("glob", pattern) if is_remote(pattern) else glob.glob(pattern))


def make_folder(path: str) -> None:
    if path.startswith(OBJECT_STORE):
        if not BUCKET.fullmatch(path):
            _remote("mkdir", path)  # it needs no parents, and `makedirs` would look for them up to the bucket
    elif is_remote(path):
        _remote("makedirs", path)
    else:
        os.makedirs(path or ".", exist_ok=True)


def remove(path: str) -> None:
    """Delete a file or a whole folder, if it is there."""
    if not exists(path):
        return
    if is_remote(path):
        _remote("rmtree" if is_folder(path) else "remove", path)
    else:
        (shutil.rmtree if is_folder(path) else os.remove)(path)


def move(path: str, destination: str) -> None:
    """Move a file or a folder within one file system. An object store can only move a file at a time."""
    if not is_remote(path):
        os.rename(path, destination)
    elif is_folder(path):
        make_folder(destination)
        for name in names_in(path):
            move(os.path.join(path, name), os.path.join(destination, name))
    else:
        _remote("rename", path, destination)


@contextlib.contextmanager
def opened(path: str, mode: str = "rb") -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        opener = stack.enter_context(_gfile(path)).GFile if is_remote(path) else open
        file = stack.enter_context(opener(path, mode))
        if is_remote(path):
            vars(file)["closed"] = False  # other libraries ask, and TensorFlow's files don't say
        yield file


def read(path: str) -> bytes:
    with opened(path) as file:
        return file.read()


def read_part(path: str, offset: int, size: int) -> bytes:
    with opened(path) as file:
        file.seek(offset)
        content = file.read(size)
    if len(content) < size:
        raise OSError(errno.EIO, "The file is shorter than it was", path)
    return content


@contextlib.contextmanager
def writing(path: str, sync: bool = True) -> Iterator[IO[bytes]]:
    """A seekable file that appears at `path` whole or not at all. `sync` makes that hold through a power cut."""
    path = resolved(path) if os.path.islink(path) else path
    folder, name = os.path.split(path)
    if not path.startswith(OBJECT_STORE):
        make_folder(folder)
    if is_remote(path):
        # An upload becomes visible only once complete.
        with tempfile.NamedTemporaryFile() as staged:
            yield staged
            staged.flush()
            with _gfile(path) as gfile:
                gfile.copy(staged.name, path, True)
        return
    partial = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        remove(partial)


def write(path: str, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def is_partial(name: str, of: str) -> bool:
    """Whether a killed `writing` of the file called `of` left this."""
    return name.startswith(f".{of}.") and name.endswith(PARTIAL)


def check_writable(folder: str) -> None:
    """It leaves nothing behind, not even the folder."""
    nearest = absolute(folder)
    try:
        while not nearest.startswith(OBJECT_STORE) and not exists(nearest) and "/" in nearest.split("://")[-1]:
            nearest = os.path.dirname(nearest)
        if not is_remote(folder):
            tempfile.TemporaryFile(dir=nearest).close()
            return
        write(probe := os.path.join(nearest, f".{uuid.uuid4().hex[:8]}{PARTIAL}"), b"")
        remove(probe)
    except OSError as error:
        remedy = "Check the name and your account's rights" if is_remote(folder) else "Choose another place"
        raise UserError(f"Can't write in '{folder or '.'}' ({error.strerror}). {remedy}.") from None
