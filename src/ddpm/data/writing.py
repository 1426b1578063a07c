"""Batches of NHWC images to an `.npz` file or a folder as they are, or to a PNG grid or a GIF as 8-bit views."""

import contextlib
import functools
import io
import itertools
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tifffile
from PIL import Image, PngImagePlugin

from ddpm.data.labels import Labelled
from ddpm.errors import UserError, option
from ddpm.io import files, outputs

GAP = 2
NUMBERED = re.compile(r"\d{6,8}\.(png|tif)")
# A note in every PNG and TIFF. It tells our files from the user's without a list that other programs would trip over.
SIGNATURE = "Software", "ddpm"
MAX_GRID_PIXELS = 2**27
FRAME_MILLISECONDS, LAST_FRAME_MILLISECONDS = 100, 1000
View = Callable[[np.ndarray], np.ndarray]


def output_kind(path: str) -> str:
    """ ".png", ".gif", ".npz", or "" for a folder."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".png", ".gif", ".npz"):
        return suffix
    if suffix[1:].isalpha() and not files.is_folder(path):
        raise UserError(
            f"Can't write '{suffix}' files. Give {option.out} a .png grid, a .gif, an .npz file or a folder."
        )
    return ""


def check_output(path: str, overwrite: bool) -> None:
    outputs.check(path, overwrite, _replaced(path, 1))


def claimed(
    path: str, count: int, overwrite: bool, inputs: Iterable[object], writes: bool
) -> contextlib.AbstractContextManager:
    """`outputs.claimed` for `count` images."""
    return outputs.claimed(path, overwrite, inputs, _replaced(path, count), writes)


def check_size(path: str, count: int, shape: tuple[int, ...]) -> None:
    if output_kind(path) in (".png", ".gif") and count * (shape[0] + GAP) * (shape[1] + GAP) > MAX_GRID_PIXELS:
        raise UserError(
            f"{count:,} images in one picture are over the limit of 134 megapixels. Write an .npz or a folder."
        )


def write_images(
    path: str,
    batches: Iterable[np.ndarray],
    count: int,
    labels: Labelled | None = None,
    columns: int | None = None,
    view: View = np.asarray,
) -> None:
    """Write as `output_kind` says. Only a picture holds all the images in memory; in a GIF each is a frame."""
    kind = output_kind(path)
    if kind == ".npz":
        write_npz(path, batches, count, labels)
    elif kind == ".png":
        write_png(path, grid(np.concatenate(list(map(view, batches))), columns))
    elif kind == ".gif":
        _write_gif(path, np.concatenate(list(map(view, batches))))
    else:
        _write_folder(path, batches, count)


def write_progression(path: str, frames: np.ndarray, labels: Labelled | None = None, view: View = np.asarray) -> None:
    """[samples, frames, H, W, C] as it is, as a GIF of grids, or as a strip for each sample."""
    kind, (count, length, *shape) = output_kind(path), frames.shape
    if kind == ".npz":
        write_npz(path, [frames], count, labels)
        return
    frames = view(frames)
    if kind == ".png":
        write_png(path, grid(frames.reshape(-1, *shape), length))
    elif kind == ".gif":
        _write_gif(path, [grid(moment) for moment in frames.swapaxes(0, 1)])
    else:
        _write_folder(path, [np.stack([grid(strip, length) for strip in frames])], count)


def grid(images: np.ndarray, columns: int | None = None) -> np.ndarray:
    """One picture, row by row, with white lines between the images."""
    count, height, width, channels = images.shape
    columns = columns or math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.pad(images, [(0, rows * columns - count), (0, GAP), (0, GAP), (0, 0)], constant_values=255)
    sheet = cells.reshape(rows, columns, height + GAP, width + GAP, channels).swapaxes(1, 2)
    return sheet.reshape(rows * (height + GAP), -1, channels)[:-GAP, :-GAP]


def viewable(image: np.ndarray) -> np.ndarray:
    """Four channels as colour and opacity. Of any other number, the first three as colour, or the first as grey."""
    return image if image.shape[-1] == 4 else image[..., :3] if image.shape[-1] >= 3 else image[..., :1]


def write_png(path: str, image: np.ndarray, sync: bool = True) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text(*SIGNATURE)
    with files.writing(path, sync) as file:
        _picture(image).save(file, "PNG", pnginfo=text)


def write_npz(path: str, batches: Iterable[np.ndarray], count: int, labels: Labelled | None = None) -> None:
    """Images as `arr_0`, beside any labels. They are streamed, which `np.savez` can't do."""
    batches = iter(batches)
    first = next(batches)
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (int(count), *first.shape[1:])}
    with files.writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("arr_0.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            for batch in itertools.chain([first], batches):
                member.write(batch.tobytes())
        for name, array in (labels.as_arrays() if labels else {}).items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)


def _write_folder(folder: str, batches: Iterable[np.ndarray], count: int) -> None:
    with outputs.whole_folder(folder, functools.partial(_earlier_images, count)) as staged:
        for index, image in enumerate(itertools.chain.from_iterable(batches)):
            if image.dtype == np.uint8 and image.shape[2] in (1, 3, 4):
                write_png(os.path.join(staged, f"{index:06d}.png"), image, sync=False)
            else:
                _write_tiff(os.path.join(staged, f"{index:06d}.tif"), image)


def _write_tiff(path: str, image: np.ndarray) -> None:
    content, is_grey = io.BytesIO(), image.shape[2] == 1
    layout: dict[str, Any] = {"photometric": "rgb" if image.shape[2] == 3 else "minisblack"}
    layout |= {} if is_grey else {"planarconfig": "contig"}
    tifffile.imwrite(content, image[..., 0] if is_grey else image, software=SIGNATURE[1], **layout)
    with files.writing(path, sync=False) as file:
        file.write(content.getvalue())


def _is_ours(path: str) -> bool:
    with files.opened(path) as file:
        if path.endswith(".png"):
            return "\0".join(SIGNATURE).encode() in file.read(64)
        with contextlib.suppress(ValueError, IndexError), tifffile.TiffFile(io.BytesIO(file.read())) as tiff:
            return tiff.pages.first.software == SIGNATURE[1]
    return False


def _replaced(path: str, count: int) -> outputs.Replaced | None:
    return None if output_kind(path) else functools.partial(_earlier_images, count)


def _earlier_images(count: int, folder: str) -> list[str]:
    """The numbered images that ddpm wrote. Anyone else's stay, so none may have a name that `count` new ones need."""
    earlier = []
    for name in filter(NUMBERED.fullmatch, files.names_in(folder)):
        if _is_ours(os.path.join(folder, name)):
            earlier.append(name)
        elif int(name.partition(".")[0]) < count:
            raise UserError(
                f"'{folder}' holds {name}, which this version of ddpm did not write. Choose another {option.out}."
            )
    return earlier


def _write_gif(path: str, frames: Iterable[np.ndarray]) -> None:
    white = functools.partial(Image.new, "RGBA", color="white")  # a GIF has no partial transparency
    first, *rest = (
        Image.alpha_composite(white(picture.size), picture).convert("RGB") if picture.mode == "RGBA" else picture
        for picture in map(_picture, frames)
    )
    durations = [FRAME_MILLISECONDS] * len(rest) + [LAST_FRAME_MILLISECONDS]
    with files.writing(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations if rest else durations[0], loop=0)


def _picture(image: np.ndarray) -> Image.Image:
    image = viewable(image)
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
