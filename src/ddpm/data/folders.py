"""Image files in a folder or a zip archive, nested to any depth."""

import abc
import collections
import functools
import io
import itertools
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

from ddpm.data import cifar, containers, splits, tables
from ddpm.data.pictures import formats_by_extension
from ddpm.data.source import Chunk, Encoded, Source, array_chunk, damaged, decode_all
from ddpm.data.targets import Target, Unreadable
from ddpm.io import files

LITTER = {
    "__macosx",
    "thumbs.db",
    "ehthumbs.db",
    "desktop.ini",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
}
# Pillow would open only the thumbnail inside some camera raw files.
RAW_PHOTOS = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}
# Pictures that Pillow doesn't read by itself: worth a line when skipped.
OTHER_PICTURES = {".heic", ".heif", ".jxl", ".svg", ".exr", ".mpo"}
MAX_ZIP_MEMBER_BYTES = 2**31


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in LITTER


def looks_like_image(name: str, plain: bool = False) -> bool:
    extension = os.path.splitext(name)[1].lower()
    is_picture = extension in formats_by_extension() or extension in RAW_PHOTOS or extension in OTHER_PICTURES
    return is_picture or (not plain and bool(containers.EXTENSIONS.search(name)))


class Member(NamedTuple):
    path: str
    """Relative, with no litter in it."""
    size: int
    place: Any = None
    """Whatever else its source needs to find it."""
    label: str | None = None


class FileSource(Source):
    @abc.abstractmethod
    def members(self) -> Sequence[Member]:
        """In the order of their images."""

    @abc.abstractmethod
    def open(self, member: Member) -> Any:
        """Several threads call this at once."""

    def read(self, target: Target) -> Iterator[Chunk]:
        by_name = {os.path.basename(member.path): member for member in self.members()}
        if cifar.is_cifar(by_name):
            contents = {name: functools.partial(self.content, member) for name, member in by_name.items()}
            images, labels, self.classes = cifar.read(self.name, self.split, contents)
            self.has_splits, self.count = True, len(images)
            for part in (slice(start, start + 256) for start in range(0, len(images), 256)):
                yield array_chunk(self.name, images[part], target, labels[part])
            return
        chosen, strays = self.choose(target.plain)
        yield Chunk([], None, [(path, "in none of the splits") for path in strays])
        yield from decode_all((self.encoded(*entry) for entry in chosen), target)

    def content(self, member: Member) -> bytes:
        with self.open(member) as file:
            return file.read()

    def encoded(self, member: Member, label: int | None, is_image: bool) -> Encoded:
        def open_picture() -> Any:
            if os.path.splitext(member.path)[1].lower() in RAW_PHOTOS:
                raise Unreadable("a camera raw file; export it as JPEG or TIFF")
            return self.open(member)

        return Encoded(member.path, open_picture, label, is_image, member.size)

    def choose(self, plain: bool) -> tuple[list[tuple[Member, int | None, bool]], list[str]]:
        """The split's files, each with its label and whether it should be an image, and the images in no split."""
        members, self.holds = self.members(), _contents(member.path for member in self.members())
        images = image_paths([member.path for member in members], plain)
        folders = {member.path: tuple(member.path.lstrip("/").split("/")[:-1]) for member in members}
        inside, strays, others = splits.select(self.name, self.split, folders, list(images))
        self.has_splits = self.has_splits or others is not None
        self.left_out = list(dict.fromkeys([*self.left_out, *(others or ())]))
        # An array among pictures is more likely to be their labels or features than one of them.
        chosen = [m for m in members if m.path in inside and (m.path in images or not m.path.lower().endswith(".npy"))]
        said = tables.Tables()
        for member in (member for member in members if not plain and tables.is_table(member.path)):
            said.add(self.full_path(member), self.content(member))

        def about(member: Member, column: Mapping[str, str]) -> str | None:
            return column.get(tables.key(self.full_path(member))) if column else None

        if marked := splits.select_marked(self.name, self.split, marks := [about(m, said.splits) for m in chosen]):
            strays += [m.path for m, mark in zip(chosen, marks, strict=True) if not mark and m.path in images]
            chosen, self.has_splits = list(itertools.compress(chosen, marked[0])), True
            self.left_out = list(dict.fromkeys([*self.left_out, *marked[1]]))
        labels = [member.label for member in chosen]
        if not any(labels):
            tops = {} if said.has_label_column else _top_folders(inside, [inside[p] for p in images if p in inside])
            labels = [tops.get(m.path) if tops or said.problem else about(m, said.labels) for m in chosen]
            if not any(labels) and (said.problem or said.labels):
                self.no_labels = said.problem or f"the table names no image that is here, but {min(said.labels)!r}"
        self.count, self.classes = sum(member.path in images for member in chosen), sorted(set(filter(None, labels)))
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(self.classes)}
        return [(m, numbers.get(label), m.path in images) for m, label in zip(chosen, labels, strict=True)], strays

    def full_path(self, member: Member) -> str:
        """No two members have the same."""
        return member.path


class FolderSource(FileSource):
    def __init__(self, path: str, split: str, validation: str | None = None) -> None:
        """A `validation` folder or file that lies inside is left out."""
        super().__init__(path, split)
        self._validation = validation if validation and not files.contains(validation, path) else None
        self._versions: dict[str, tuple[int, ...]] = {}
        self._closed: list[tuple[str, str]] = []
        # At a URL every file's status is a request of its own.
        with ThreadPoolExecutor(32) as pool:
            self._walk("", (), pool.map if files.is_remote(path) else map)

    def members(self) -> Sequence[Member]:
        return [Member(path, sum(version[:1])) for path, version in sorted(self._versions.items())]

    def fingerprint(self) -> Any:
        return sorted(self._versions.items()), self._closed

    def read(self, target: Target) -> Iterator[Chunk]:
        yield Chunk([], None, self._closed)
        yield from super().read(target)

    def open(self, member: Member) -> Any:
        full = os.path.join(self.name, member.path)
        # One request, whose failure can't be taken for a fault in the image.
        return io.BytesIO(files.read(full)) if files.is_remote(full) and looks_like_image(full) else files.opened(full)

    def _walk(self, relative: str, ancestors: tuple[str, ...], map_over: Callable) -> None:
        """Through linked folders, but not round in a circle."""
        folder = os.path.join(self.name, relative) if relative else self.name
        real = folder if files.is_remote(folder) else os.path.realpath(folder)
        if real in ancestors:
            return
        if self._validation and files.contains(self._validation, folder):
            self.left_out, self.without_validation = [*self.left_out, f"the validation folder {relative!r}"], True
            return
        try:
            paths = [os.path.join(relative, name) for name in files.names_in(folder) if not is_litter(name)]
            found = list(map_over(files.status, [os.path.join(self.name, path) for path in paths]))
        except PermissionError:
            self._closed.append((f"{relative}/", "no permission to read this folder"))
            return
        held_out = self._validation and files.status(self._validation)
        for path, status in zip(paths, found, strict=True):
            if status.kind == "folder":
                self._walk(path, (*ancestors, real), map_over)
            elif (
                held_out and status == held_out and files.contains(str(self._validation), os.path.join(self.name, path))
            ):
                self.left_out, self.without_validation = [*self.left_out, f"the validation file {path!r}"], True
            elif status.kind != "special":
                self._versions[path] = status.version


class OneFile(FileSource):
    """A stack or a volume."""

    def fingerprint(self) -> Any:
        return files.version(self.name)

    def members(self) -> Sequence[Member]:
        return [Member(os.path.basename(self.name), 0)]

    def open(self, member: Member) -> Any:
        return io.BytesIO(files.read(self.name)) if files.is_remote(self.name) else files.opened(self.name)


class ZipSource(FileSource):
    def fingerprint(self) -> Any:
        return files.version(self.name)

    def members(self) -> Sequence[Member]:
        found = {member_path(info.filename): info for info in self._archive.infolist()}
        return [Member(path, found[path].file_size, found[path]) for path in sorted(filter(None, found))]

    def open(self, member: Member) -> Any:
        return _extract(self._archive, member.place)

    def read(self, target: Target) -> Iterator[Chunk]:
        try:
            with files.opened(self.name) as file, zipfile.ZipFile(file) as self._archive:
                yield from super().read(target)
        except zipfile.BadZipFile as error:
            raise damaged(self.name, error) from None


def member_path(name: str) -> str:
    """Of an archive's entry. It is empty for a folder or litter."""
    path = name.replace("\\", "/").removeprefix("./")
    return "" if path.endswith("/") or any(map(is_litter, path.split("/"))) else path


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.file_size > MAX_ZIP_MEMBER_BYTES:
        raise Unreadable("over the limit of 2 GB for a file in a zip")
    if member.flag_bits & 1:
        raise Unreadable("it is encrypted; unpack the zip first")
    try:
        return io.BytesIO(archive.read(member))
    except (zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        raise Unreadable(str(error)) from None


def image_paths(paths: Sequence[str], plain: bool) -> dict[str, None]:
    """The files that are meant as images, in order. Arrays count, and so do files with no extension, as DICOM series
    often have, unless they are outnumbered by pictures."""
    kinds = [[path for path in paths if looks_like_image(path, plain)]]
    if not plain:
        arrays = [path for path in paths if path.lower().endswith(".npy")]
        bare = [path for path in paths if re.search(r"(^|/)[^/.]*\d[^/.]*$|\.\d+$", path)]
        kinds += [kind for kind in (arrays, bare) if len(kind) > len(kinds[0])]
    return dict.fromkeys(sorted(path for kind in kinds for path in kind))


def _contents(paths: Iterable[str]) -> str:
    kinds = collections.Counter(os.path.splitext(path)[1].lower() for path in paths).most_common(6)
    listed = ", ".join(f"{count:,} {kind!r}" if kind else f"{count:,} with no extension" for kind, count in kinds)
    return f"Its files are: {listed}." if kinds else "It is empty."


def _top_folders(folders: Mapping[str, splits.Folders], of_images: Sequence[splits.Folders]) -> dict[str, str]:
    """Each file's folder at the first level that tells the images apart. A stray image above that level has none."""
    shared = len(os.path.commonprefix(of_images))  # noqa: RUF071 (these are lists of names)
    inside = [own for own in of_images if len(own) > shared]
    names = {own[shared] for own in inside}
    if len(names) < 2:
        return _top_folders(folders, inside) if inside else {}
    return {path: own[shared] for path, own in folders.items() if len(own) > shared and own[shared] in names}
