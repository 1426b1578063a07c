"""Tar archives, one or many, such as WebDataset's shards."""

import contextlib
import functools
import io
import itertools
import json
import lzma
import os
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from ddpm.data.folders import FileSource, Member, looks_like_image, member_path
from ddpm.data.shards import choose_shards, examples_in_a_block
from ddpm.data.source import Blocks, Chunk, Encoded, damaged
from ddpm.data.targets import Target, Unreadable
from ddpm.io import cache, files
from ddpm.system import progress

TAR_FILE = re.compile(r"\.(tar|tar\.(gz|bz2|xz)|tgz|tbz2|txz)$", re.IGNORECASE)
READ_ERRORS = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
MAX_MEMBER_BYTES, MAX_LABEL_BYTES = 2**31, 2**20


class TarSource(FileSource):
    def __init__(self, name: str, split: str, paths: Sequence[str], validation: str | None = None) -> None:
        super().__init__(name, split)
        self.paths = choose_shards(self, paths, validation)
        self._reading: tuple[str, IO[bytes], contextlib.ExitStack] | None = None

    def fingerprint(self) -> Any:
        return [(path, files.version(path)) for path in self.paths]

    def members(self) -> Sequence[Member]:
        return self._members

    @functools.cached_property
    def _members(self) -> list[Member]:
        """Shard by shard. A compressed one can only be read forward, so it keeps its own order."""
        members = []
        with progress.bar("Indexing", len(self.paths), "archive", leave=False) as bar:
            for path in self.paths:
                entries = self._without_extra_pictures(_index(path))
                members += [
                    Member(name, size, (path, offset), label)
                    for name, offset, size, label in (sorted(entries) if _is_plain(path) else entries)
                ]
                bar.update()
        return members

    def full_path(self, member: Member) -> str:
        return member.path if len(self.paths) == 1 else f"{member.place[0]}/{member.path}"

    def read(self, target: Target) -> Iterator[Chunk]:
        try:
            yield from super().read(target)
        except READ_ERRORS as error:
            raise damaged(self.name, error) from None
        finally:
            self._close()

    def open(self, member: Member) -> Any:
        path, offset = member.place
        if not (self._reading and self._reading[0] == path):
            self._close()
            stack = contextlib.ExitStack()
            self._reading = path, stack.enter_context(_opened(path)).fileobj, stack
        self._reading[1].seek(offset)
        return io.BytesIO(self._reading[1].read(member.size))

    def encoded(self, member: Member, label: int | None, is_image: bool) -> Encoded:
        """The archive is read here, in order, and not by the decoding threads."""
        if member.size > MAX_MEMBER_BYTES:
            return Encoded(member.path, _too_large, label, is_image)
        file = self.open(member)
        return Encoded(member.path, lambda: file, label, is_image, member.size)

    def blocks(self) -> Blocks | None:
        if not all(map(_is_plain, self.paths)):
            return None
        chosen = sorted((entry for entry in self.choose(False)[0] if entry[2]), key=lambda entry: entry[0].place)
        self._close()
        if not chosen:
            return None
        total, blocks = sum(member.size for member, *_ in chosen), []
        for path, entries in itertools.groupby(chosen, lambda entry: entry[0].place[0]):
            members, size = [member for member, *_ in entries], examples_in_a_block(path, total / len(chosen))
            blocks += [members[start : start + size] for start in range(0, len(members), size)]
        labels = [label for _, label, _ in chosen]
        if self.classes and None in labels:
            self.classes, self.no_labels = (), f"{chosen[labels.index(None)][0].path!r} has no class"
        numbers = np.array(labels) if self.classes else None
        return Blocks(np.array(list(map(len, blocks))), total, lambda at: _read_block(blocks[at]), lambda: numbers)

    def _without_extra_pictures(self, entries: list[list[Any]]) -> list[list[Any]]:
        """Beside `a.jpg`, WebDataset's `a.mask.png` is something about that image, not another one."""
        stems = {entry[0]: os.path.splitext(entry[0])[0] for entry in entries if looks_like_image(entry[0])}
        main = {stem for name, stem in stems.items() if stem == _sample(name)}
        extra = {name for name, stem in stems.items() if stem not in main and _sample(name) in main}
        if 2 * len(extra) < len(main) or not extra:
            return entries
        note = f"pictures like '*.{os.path.basename(min(extra)).partition('.')[2]}', which lie beside others"
        self.left_out = list(dict.fromkeys([*self.left_out, note]))
        return [entry for entry in entries if entry[0] not in extra]

    def _close(self) -> None:
        if self._reading:
            self._reading[2].close()
        self._reading = None


def _read_block(members: Sequence[Member]) -> list[Encoded]:
    path, start = members[0].place
    content = memoryview(files.read_part(path, start, members[-1].place[1] + members[-1].size - start))
    parts = (content[member.place[1] - start :][: member.size] for member in members)
    return [Encoded(m.path, functools.partial(io.BytesIO, part)) for m, part in zip(members, parts, strict=True)]


def _too_large() -> Any:
    raise Unreadable("over the limit of 2 GB for a file in an archive")


def _is_plain(path: str) -> bool:
    return path.lower().endswith(".tar")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    with files.opened(path) as file, tarfile.open(fileobj=file) as archive:
        yield archive


def _index(path: str) -> list[list[Any]]:
    """Each file's name, offset, size and label. It takes a pass over the archive, so it is cached."""

    def make(place: str) -> None:
        try:
            files.write(place, json.dumps(_scan(path)).encode())
        except READ_ERRORS as error:
            raise damaged(path, error) from None

    with cache.intact(cache.path_for("indexes", [path, files.version(path)]), make) as place:
        return json.loads(files.read(place))


def _scan(path: str) -> list[list[Any]]:
    """In WebDataset's way, `a.cls` or the `label` in `a.json` is the class of `a.jpg`."""
    entries: list[list[Any]] = []
    labels: dict[str, str] = {}
    places: dict[str, tuple[int, int]] = {}
    with _opened(path) as archive:
        for info in archive:
            if info.islnk() and info.linkname in places and (name := member_path(info.name)):
                entries.append([name, *places[info.linkname]])
            if not (info.isfile() and (name := member_path(info.name))):
                continue
            places[info.name] = info.offset_data, info.size
            if name.endswith(".cls") and info.size < MAX_LABEL_BYTES:
                labels[os.path.splitext(name)[0]] = archive.extractfile(info).read().decode(errors="replace").strip()
                continue
            if name.endswith(".json") and info.size < MAX_LABEL_BYTES and os.path.basename(name) != "dataset.json":
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    if isinstance(label := json.load(archive.extractfile(info))["label"], int | str):
                        labels.setdefault(os.path.splitext(name)[0], str(label))
                continue
            entries.append([name, info.offset_data, info.size])
        archive.fileobj.seek(archive.offset)
        if len(archive.fileobj.read(tarfile.BLOCKSIZE)) < tarfile.BLOCKSIZE:  # tarfile takes that for the end
            raise EOFError("the archive is cut short")
    return [[*entry, labels.get(os.path.splitext(entry[0])[0]) or labels.get(_sample(entry[0]))] for entry in entries]


def _sample(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, name.partition(".")[0])
