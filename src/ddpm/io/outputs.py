"""The rules for every output: it never touches an input, has one writer, and appears only once it is whole."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence

from ddpm.errors import UserError, option
from ddpm.io import files, lease

# Lies in a folder whose files are being exchanged one by one. What is beside it is no result yet.
UNFINISHED = ".unfinished"

Replaced = Callable[[str], list[str]]
"""Names the entries of an output folder that a new result replaces. It refuses any that ddpm didn't write."""


def check(path: str, overwrite: bool, replaced: Replaced | None = None) -> None:
    """Refuse an output that can't be written or would replace something. It is a folder if `replaced` is given."""
    folder = replaced is not None
    if not path:
        raise UserError(f"The output path is empty. Name a file or folder with {option.out}.")
    if files.exists(path) and files.is_folder(path) != folder:
        raise UserError(f"'{path}' already exists as a {'file' if folder else 'folder'}. Choose another {option.out}.")
    in_use = files.exists(path)
    if replaced:
        replaced(path)
        in_use = any(not name.startswith(".") for name in files.names_in(path)) and not is_unfinished(path)
    if in_use and not overwrite:
        raise UserError(
            f"'{path}' already exists. Choose another {option.out}, or add {option.overwrite} to replace it."
        )
    if not files.is_remote(path):  # there, taking the lease finds out
        files.check_writable(path if folder else os.path.dirname(path))


def is_unfinished(folder: str) -> bool:
    return files.exists(os.path.join(folder, UNFINISHED))


def overlapped(paths: Sequence[str], inputs: Iterable[object], may_hold: bool = False) -> str | None:
    """The first of the inputs that one of the `paths` is, lies in or, unless they `may_hold` inputs, contains.

    Inputs that name no file, such as arrays and public data sets, are passed over.
    """
    for name in (files.normalise(item) for item in inputs if isinstance(item, str | os.PathLike) and item != ""):
        for place, path in itertools.product(_places(name, paths), paths):
            if files.contains(place, path) or (not may_hold and files.contains(path, place)):
                return name
    return None


def check_apart(path: str, inputs: Iterable[object], may_hold: bool = False) -> None:
    if name := overlapped([path], inputs, may_hold):
        raise UserError(f"The output '{path}' overlaps '{name}', which is an input or the run's data. Write elsewhere.")


@contextlib.contextmanager
def claimed(
    path: str, overwrite: bool, inputs: Iterable[object], replaced: Replaced | None = None, writes: bool = True
) -> Iterator[None]:
    """Check the output, and keep other jobs from it until the block ends.

    Of several workers, only the one that `writes` holds the output.
    """
    check_apart(path, inputs)
    check(path, overwrite, replaced)
    if not writes:
        yield
        return
    target = files.resolved(path)
    refusal = f"Another job is writing '{path}'. Wait for it, or choose another {option.out}."
    with lease.held(_hidden(target, ".lock", replaced is not None), refusal):
        _clear_up(target, replaced is not None)
        check(path, overwrite, replaced)  # another job may have finished since
        yield


@contextlib.contextmanager
def whole_folder(path: str, replaced: Replaced) -> Iterator[str]:
    """Yields an empty folder to fill. What it then holds takes the place of the earlier result at `path`."""
    path = files.resolved(path)
    staged = _hidden(path, files.PARTIAL, folder=True)
    files.remove(staged)
    files.make_folder(staged)
    try:
        yield staged
        earlier = replaced(path)
        if earlier and not files.is_remote(path):
            _sync(staged)
    except BaseException:
        files.remove(staged)
        raise
    if _can_rename(path) and not files.contains(path, ".") and set(files.names_in(path)) == set(earlier):
        retired = _hidden(path, ".replaced", folder=True)
        if files.exists(path):
            shutil.copymode(path, staged)
            files.move(path, retired)
        files.move(staged, path)
        files.remove(retired)
        return
    # All that is old goes before anything new comes, so that the two are never mixed.
    if not is_unfinished(path):
        files.write(os.path.join(staged, UNFINISHED), b"")  # where a kill leaves no litter
        files.move(os.path.join(staged, UNFINISHED), os.path.join(path, UNFINISHED))
    for name in earlier:
        files.remove(os.path.join(path, name))
    for name in files.names_in(staged):
        files.move(os.path.join(staged, name), os.path.join(path, name))
    files.remove(staged)
    files.remove(os.path.join(path, UNFINISHED))


def _places(name: str, paths: Sequence[str]) -> Iterator[str]:
    """All that reading `name` may reach: itself or its pattern's matches, and what is linked from inside.

    A set may be a million links to files, so of those only the ones that lead into the `paths` are given.
    """
    waiting = [name] if files.exists(name) else files.matching(name) if "*" in name else []
    yield from waiting
    seen, outputs = set(), tuple(f"{files.real(path)}/" for path in paths)
    while waiting:
        folder = files.real(waiting.pop())
        if folder in seen or not os.path.isdir(folder) or not os.access(folder, os.R_OK | os.X_OK):
            continue
        seen.add(folder)
        with os.scandir(folder) as entries:
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                if entry.is_symlink() and (entry.is_dir() or f"{files.real(entry.path)}/".startswith(outputs)):
                    yield entry.path
                if entry.is_dir():
                    waiting.append(entry.path)


def _can_rename(folder: str) -> bool:
    if files.is_remote(folder):
        return False
    return not os.path.exists(folder) or (not os.path.ismount(folder) and os.access(os.path.dirname(folder), os.W_OK))


def _hidden(path: str, suffix: str, folder: bool) -> str:
    """A name for work in progress: beside the output or, if it is a folder that must stay in place, inside it."""
    parent, name = os.path.split(path)
    return os.path.join(path if folder and not _can_rename(path) else parent, f".{name}{suffix}")


def _clear_up(path: str, folder: bool) -> None:
    """Deal with what a killed job left."""
    parent, name = os.path.split(path)
    if not folder:
        beside = [] if files.is_remote(path) else files.names_in(parent)  # an upload leaves nothing half-written
        for left in (found for found in beside if files.is_partial(found, name)):
            files.remove(os.path.join(parent, left))
    elif files.exists(retired := _hidden(path, ".replaced", folder)):
        if files.exists(path):
            files.remove(retired)
        else:
            files.move(retired, path)


def _sync(folder: str) -> None:
    """Make the new files last through a power cut before the old ones go."""
    for name in files.walk(folder):
        with open(os.path.join(folder, name), "rb") as file:
            os.fsync(file.fileno())
