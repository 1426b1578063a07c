"""Image files in a folder or a zip archive, nested to any depth."""

import collections
import functools
import io
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from ddpm import files
from ddpm.data.source import FILES_PER_CHUNK, Chunk, Encoded, Source, check_split, damaged, decode_chunk
from ddpm.errors import UserError
from ddpm.images.reading import Target, Unreadable, formats_by_extension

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
SPLIT_FOLDERS = {
    name: name.removesuffix("ing") for name in ["train", "training", "test", "testing", "val", "valid", "validation"]
}
# Pillow would open only the thumbnail inside some camera raw files.
RAW_PHOTOS = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}
# Pictures that Pillow doesn't read: worth a line when skipped.
OTHER_PICTURES = {".heic", ".heif", ".jxl", ".svg", ".exr", ".mpo"}
MAX_ZIP_MEMBER_BYTES = 2**31


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in LITTER


def looks_like_image(name: str) -> bool:
    extension = os.path.splitext(name)[1].lower()
    return extension in formats_by_extension() or extension in RAW_PHOTOS or extension in OTHER_PICTURES


class FileSource(Source):
    def decode(self, paths: Sequence[str], opener: Callable[[str], Any], target: Target) -> Iterator[Chunk]:
        """`paths` are sorted, relative and free of litter."""
        if splits := _split_folders(paths):
            strays = [path for path in paths if path not in splits and looks_like_image(path)]
            if len(strays) > sum(map(looks_like_image, splits)):
                raise UserError(
                    f"'{self.name}' has splits, as in {os.path.dirname(min(splits))!r}, but most of its images are in "
                    f"none, such as {strays[0]!r}. Give the subfolder that you mean, or rename those of the splits."
                )
            check_split(self.name, self.split, sorted({*splits.values()}), " Or give that split's own folder.")
            yield Chunk([], None, [(path, "outside the folders of the splits") for path in strays])
            self.has_splits, paths = True, [path for path in paths if splits.get(path) == self.split]
        tops = _top_folders(paths)
        self.count, self.classes = sum(map(looks_like_image, paths)), sorted({*tops.values()})
        numbers = {name: number for number, name in enumerate(self.classes)}

        def open_picture(path: str) -> Any:
            if os.path.splitext(path)[1].lower() in RAW_PHOTOS:
                raise Unreadable("a camera raw file; export it as JPEG or TIFF")
            return opener(path)

        for start in range(0, len(paths), FILES_PER_CHUNK):
            items = [
                Encoded(
                    path, functools.partial(open_picture, path), numbers.get(tops.get(path, "")), looks_like_image(path)
                )
                for path in paths[start : start + FILES_PER_CHUNK]
            ]
            yield decode_chunk(items, target)


class FolderSource(FileSource):
    def __init__(self, path: str, split: str) -> None:
        super().__init__(path, split)
        self._versions: dict[str, tuple[int, ...]] = {}
        self._closed: list[tuple[str, str]] = []
        # At a URL every file's status is a request of its own.
        with ThreadPoolExecutor(32) as pool:
            self._walk("", (), pool.map if files.is_remote(path) else map)

    def fingerprint(self) -> Any:
        return sorted(self._versions.items()), self._closed

    def read(self, target: Target) -> Iterator[Chunk]:
        yield Chunk([], None, self._closed)
        yield from self.decode(sorted(self._versions), self._open, target)

    def _open(self, path: str) -> Any:
        full = os.path.join(self.name, path)
        # One request, whose failure can't be taken for a fault in the image.
        return io.BytesIO(files.read(full)) if files.is_remote(full) and looks_like_image(path) else files.reading(full)

    def _walk(self, relative: str, ancestors: tuple[str, ...], map_over: Callable) -> None:
        """Through linked folders, but not round in a circle."""
        folder = os.path.join(self.name, relative) if relative else self.name
        real = folder if files.is_remote(folder) else os.path.realpath(folder)
        if real in ancestors:
            return
        try:
            paths = [os.path.join(relative, name) for name in files.names_in(folder) if not is_litter(name)]
            found = list(map_over(files.status, [os.path.join(self.name, path) for path in paths]))
        except PermissionError:
            self._closed.append((f"{relative}/", "no permission to read this folder"))
            return
        for path, status in zip(paths, found, strict=True):
            if status.kind == "folder":
                self._walk(path, (*ancestors, real), map_over)
            elif status.kind != "special":
                self._versions[path] = status.version


class ZipSource(FileSource):
    def fingerprint(self) -> Any:
        return files.version(self.name)

    def read(self, target: Target) -> Iterator[Chunk]:
        try:
            with files.reading(self.name) as file, zipfile.ZipFile(file) as archive:
                members = {info.filename.replace("\\", "/").removeprefix("./"): info for info in archive.infolist()}
                paths = [path for path in members if path[-1:] != "/" and not any(map(is_litter, path.split("/")))]
                yield from self.decode(sorted(paths), lambda path: _extract(archive, members[path]), target)
        except zipfile.BadZipFile as error:
            raise damaged(self.name, error) from None


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    if member.file_size > MAX_ZIP_MEMBER_BYTES:
        raise Unreadable("over the limit of 2 GB for a file in a zip")
    if member.flag_bits & 1:
        raise Unreadable("it is encrypted; unpack the zip first")
    try:
        return io.BytesIO(archive.read(member))
    except (zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        raise Unreadable(str(error)) from None


def _split_folders(paths: Sequence[str]) -> dict[str, str]:
    """Each file's split, at the first level where the folders of two splits stand side by side, if there is one."""
    folders = {path: path.lower().lstrip("/").split("/")[:-1] for path in paths}
    within = collections.defaultdict(set)
    for own in {tuple(folders[path]) for path in paths if looks_like_image(path)}:
        for depth, name in enumerate(own):
            if name in SPLIT_FOLDERS:
                within[own[:depth]].add(SPLIT_FOLDERS[name])
    if not (depths := [len(parent) for parent, splits in within.items() if len(splits) > 1]):
        return {}
    level = min(depths)
    names = {path: own[level] for path, own in folders.items() if len(own) > level}
    return {path: SPLIT_FOLDERS[name] for path, name in names.items() if name in SPLIT_FOLDERS}


def _top_folders(paths: Sequence[str]) -> dict[str, str]:
    """Each file's folder at the first level that tells the images apart. Empty unless every image is in one."""
    folders = {path: path.lstrip("/").split("/")[:-1] for path in paths}
    of_images = [folders[path] for path in paths if looks_like_image(path)]
    shared = len(os.path.commonprefix(of_images))  # noqa: RUF071 (these are lists of names)
    if not all(len(own) > shared for own in of_images):
        return {}
    names = {own[shared] for own in of_images}
    return {path: own[shared] for path, own in folders.items() if len(own) > shared and own[shared] in names}
