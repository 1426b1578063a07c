"""The images in one file: a picture, the pages of a TIFF, the slices of a NIfTI or DICOM volume, or an array."""

import dataclasses
import gzip
import importlib
import importlib.util
import io
import math
import re
import struct
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np
import tifffile
from PIL import ImageSequence

from ddpm.data import fitting, pictures
from ddpm.data.targets import NotAnImage, Picture, Target, Unreadable
from ddpm.data.values import narrowest

# Beside Pillow's own.
EXTENSIONS = re.compile(r"\.(nii|nii\.gz|dcm|dicom|ima|btf|tf8|lsm|stk)$", re.IGNORECASE)
# The libraries that only some users need, and the extra that brings each.
EXTRAS = {"nibabel": "medical", "pydicom": "medical", "pillow_heif": "heic"}
MAX_VOLUME_VALUES = 2**31
MOST_UNNAMED_CHANNELS = 16


def installed_extras() -> list[str]:
    return [name for name in EXTRAS if importlib.util.find_spec(name)]


def decode_file(name: str, file: IO[bytes], target: Target) -> list[Picture]:
    """It is recognised by its first bytes, or by its name where those say nothing."""
    if target.plain:
        return [pictures.decode(file, target)]
    head, name = file.read(132), name.lower()
    file.seek(0)
    read: Callable[[IO[bytes], Target], Iterable[Picture]]
    if head[128:] == b"DICM" or name.endswith((".dcm", ".dicom")):
        read = _dicom
    elif name.endswith((".nii", ".nii.gz")):
        read = _nifti
    elif name.endswith(".npy"):
        read = _array
    elif head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        read = _tiff
    elif head.startswith(b"\x89PNG") and head[24:26] in (b"\x10\2", b"\x10\4", b"\x10\6"):
        read = _deep_colour_png
    elif head[4:12] in (b"ftypheic", b"ftypheix", b"ftyphevc") or name.endswith((".heic", ".heif")):
        read = _heic
    else:
        return [pictures.decode(file, target)]
    with pictures.blaming_the_file():
        return list(read(file, target))


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        extra = EXTRAS[name]
        raise Unreadable(f'it needs {name}; `pip install ".[{extra}]"`, or set DDPM_EXTRAS={extra} for bin/') from None


def _frames(values: np.ndarray, target: Target, alpha: bool = False) -> list[Picture]:
    """Of [..., H, W, C]."""
    frames = values.reshape(-1, *values.shape[-3:]).astype(values.dtype.newbyteorder("="), copy=False)
    try:
        return [fitting.from_array(frame, target, alpha) for frame in frames]
    except Unreadable as error:
        if error.survey.types:
            error.survey = fitting.surveyed(frames, target, alpha)
        raise


def _check_volume(shape: Iterable[int]) -> None:
    if math.prod(shape) > MAX_VOLUME_VALUES:
        raise Unreadable(f"over the limit of {MAX_VOLUME_VALUES:,} values in a file; split it first")


def _by_pillow(file: IO[bytes], target: Target) -> list[Picture]:
    file.seek(0)
    return [pictures.decode(file, target)]


def _tiff(file: IO[bytes], target: Target) -> Iterable[Picture]:
    with tifffile.TiffFile(file) as tiff:
        names = set(re.findall(r'FileName="([^"]*)"|<(BinaryOnly)', tiff.ome_metadata or ""))
    file.seek(0)
    # Where a set spans several files, tifffile would read the others too, or fill their places with zeros.
    alone: dict[str, Any] = {"is_ome": False} if len(names) > 1 or ("", "BinaryOnly") in names else {}
    with tifffile.TiffFile(file, is_mmstack=False, is_ndtiff=False, **alone) as tiff:
        stacks = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series
        first = stacks[0].keyframe
        # Pillow knows palettes, CMYK, orientation and colour profiles.
        is_plain = first.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        is_single = len(stacks) == 1 and stacks[0].size == first.size
        is_picture = first.bitspersample in (1, 2, 4, 8) and first.sampleformat == 1
        is_picture = is_picture and len(first.extrasamples) == _has_alpha(first)
        if is_single and (is_picture or not is_plain):
            return _by_pillow(file, target)
        if not is_plain:
            file.seek(0)
            with pictures.opened(file) as image:
                return [pictures.from_pillow(page, target) for page in ImageSequence.Iterator(image)]
        return [picture for stack in stacks for picture in _stack(stack, target)]


def _has_alpha(page: Any) -> bool:
    return len(page.extrasamples) == 1 and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED


def _stack(series: Any, target: Target) -> list[Picture]:
    _check_volume(series.shape)
    values, axes = series.asarray(), series.axes
    values = values * np.uint8(255) if values.dtype == bool else values
    if "Q" in axes and not set(axes) & {"C", "S"}:  # it was saved as a bare array, so its axes have no names
        found = _channels_last(values, target._replace(channels=None) if target.channels == 1 else target)
        return _frames(values[..., None] if found is None else found, target)
    channels = [place for place, axis in enumerate(axes) if axis in "CS"]
    values = np.moveaxis(values, channels, range(-len(channels), 0))
    values = values.reshape(*values.shape[: values.ndim - len(channels)], -1)
    # tifffile marks the last of any four planes as alpha, so in a deep array that it wrote, that may be a channel.
    is_opaque = values.dtype.kind == "u" and values[..., -1].min() == np.iinfo(values.dtype).max
    believed = values.dtype == np.uint8 or series.kind != "shaped" or is_opaque or target.channels in (1, 3)
    return _frames(values, target, _has_alpha(series.keyframe) and "C" not in axes and believed)


def _channels_last(values: np.ndarray, target: Target) -> np.ndarray | None:
    """An array of three or more unnamed axes as [..., H, W, C], or None if its shape doesn't say."""
    first, middle, last = values.shape[-3:]
    is_short = last <= min(MOST_UNNAMED_CHANNELS, first - 1, middle - 1) and target.channels != 1
    if last <= 4 or last == target.channels or is_short:
        return values
    if first == (target.channels or 0) > 1:
        return np.moveaxis(values, -3, -1)
    if target.channels == 1:  # slices, along the last axis if only that one differs
        return (np.moveaxis(values, -1, -3) if first == middle != last else values)[..., None]
    return None


def _array(file: IO[bytes], target: Target) -> list[Picture]:
    values = np.load(io.BytesIO(file.read()), allow_pickle=False)
    if values.ndim not in (2, 3) or min(values.shape[1:2] if values.ndim == 3 else values.shape) <= 4:
        raise Unreadable(f"its shape is {values.shape}, not that of one image")
    if values.ndim == 3 and values.shape[0] <= 4 < values.shape[2]:
        values = np.moveaxis(values, 0, 2)
    if (found := _channels_last(np.atleast_3d(values), target)) is None:
        raise Unreadable(f"its shape {values.shape} may mean channels or slices; set the channels, to 1 for slices")
    return _frames(found, target, found.dtype == np.uint8 and found.shape[-1] == 4)


def _deep_colour_png(file: IO[bytes], target: Target) -> list[Picture]:
    """Pillow would drop the lower 8 bits."""
    import imagecodecs  # slow to import

    content = file.read()
    with pictures.opened(io.BytesIO(content)) as image:  # which refuses a huge one
        values, alpha = imagecodecs.png_decode(content), image.has_transparency_data
    if target.dtype != "uint8":
        return _frames(values, target, alpha)
    return [_by_pillow(file, target)[0]._replace(survey=fitting.surveyed(values[None], target, alpha))]


def _heic(file: IO[bytes], target: Target) -> list[Picture]:
    return [pictures.from_pillow(_library("pillow_heif").open_heif(file.read()).to_pillow(), target)]


def _nifti(file: IO[bytes], target: Target) -> list[Picture]:
    """Slice k is `data[:, :, k]`, as nibabel has it. A series gives each volume's slices in turn."""
    nibabel, content = _library("nibabel"), file.read()
    stream = gzip.GzipFile(fileobj=io.BytesIO(content)) if content[:2] == b"\x1f\x8b" else io.BytesIO(content)
    is_second_version = stream.read(4) in (struct.pack("<i", 540), struct.pack(">i", 540))
    stream.seek(0)
    volume = (nibabel.Nifti2Image if is_second_version else nibabel.Nifti1Image).from_stream(stream)
    _check_volume(volume.shape)
    values = np.asanyarray(volume.dataobj)
    if values.ndim < 2 or min(values.shape[:2]) < 2:
        raise Unreadable(f"its shape is {values.shape}, not that of slices")
    colours = [values[name] for name in values.dtype.names] if values.dtype.names else [values]
    slices = [np.moveaxis(plane.reshape(*plane.shape[:2], -1, order="F"), 2, 0) for plane in colours]
    return _frames(np.stack(slices, axis=-1), target, alpha=len(colours) == 4)


def _dicom(file: IO[bytes], target: Target) -> list[Picture]:
    pydicom = _library("pydicom")
    data = pydicom.dcmread(io.BytesIO(file.read()), force=True)
    if not any(name in data for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise NotAnImage("a DICOM file with no image in it")
    _check_volume([data.Rows, data.Columns, int(data.get("NumberOfFrames") or 1)])
    values = data.pixel_array
    if data.PhotometricInterpretation == "PALETTE COLOR":
        values = pydicom.pixels.apply_color_lut(values, data)
        return _frames(values, target, alpha=values.shape[-1] == 4)
    if data.SamplesPerPixel > 1:
        return _frames(values, target)
    frames = values.reshape(-1, data.Rows, data.Columns, 1)
    scaled = np.stack([pydicom.pixels.apply_modality_lut(frame, _rescaling(data, i)) for i, frame in enumerate(frames)])
    if scaled.dtype != values.dtype and np.array_equal(scaled, np.rint(scaled)):  # Hounsfield units stay whole
        scaled = scaled.astype(narrowest(scaled.min(), scaled.max(), ("int16", "uint16")))
    polarity = frozenset([data.PhotometricInterpretation])
    return [p._replace(survey=dataclasses.replace(p.survey, polarities=polarity)) for p in _frames(scaled, target)]


def _rescaling(data: Any, frame: int) -> Any:
    """An enhanced file keeps it for each frame or for all, and any other at its top."""
    groups = [
        *data.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1],
        *data.get("SharedFunctionalGroupsSequence", []),
    ]
    return next((found[0] for group in groups if (found := group.get("PixelValueTransformationSequence"))), data)
