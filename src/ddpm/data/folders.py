"""Image files in a folder or a zip archive, nested to any depth."""

import functools
import io
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from ddpm.data import splits
from ddpm.data.pictures import Target, Unreadable, formats_by_extension
from ddpm.data.source import FILES_PER_CHUNK, Chunk, Encoded, Source, damaged, decode_chunk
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
        folders = {path: tuple(path.lstrip("/").split("/")[:-1]) for path in paths}
        chosen, strays, others = splits.select(self.name, self.split, folders, list(filter(looks_like_image, paths)))
        yield Chunk([], None, [(path, "outside the folders of the splits") for path in strays])
        self.has_splits, self.left_out = others is not None, [*self.left_out, *(others or ())]
        paths, tops = list(chosen), _top_folders(chosen)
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
    def __init__(self, path: str, split: str, validation: str | None = None) -> None:
        """A `validation` folder that lies inside is left out."""
        super().__init__(path, split)
        self._validation = validation if validation and not files.contains(validation, path) else None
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
        return io.BytesIO(files.read(full)) if files.is_remote(full) and looks_like_image(path) else files.opened(full)

    def _walk(self, relative: str, ancestors: tuple[str, ...], map_over: Callable) -> None:
        """Through linked folders, but not round in a circle."""
        folder = os.path.join(self.name, relative) if relative else self.name
        real = folder if files.is_remote(folder) else os.path.realpath(folder)
        if real in ancestors:
            return
        if self._validation and files.contains(self._validation, folder):
            self.left_out = [*self.left_out, f"the validation folder {relative!r}"]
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
            with files.opened(self.name) as file, zipfile.ZipFile(file) as archive:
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


def _top_folders(folders: Mapping[str, splits.Folders]) -> dict[str, str]:
    """Each file's folder at the first level that tells the images apart. Empty unless every image is in one."""
    of_images = [own for path, own in folders.items() if looks_like_image(path)]
    shared = len(os.path.commonprefix(of_images))  # noqa: RUF071 (these are lists of names)
    if not all(len(own) > shared for own in of_images):
        return {}
    names = {own[shared] for own in of_images}
    return {path: own[shared] for path, own in folders.items() if len(own) > shared and own[shared] in names}
