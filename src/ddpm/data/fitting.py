"""Giving images the size, type and channels of a `Target`."""

import contextlib
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageCms, ImageOps

from ddpm.data.targets import Picture, Target, Unreadable
from ddpm.data.values import Survey

NO_DATA = 1e30
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def from_array(values: np.ndarray, target: Target, alpha: bool | None = None) -> Picture:
    """One HWC image."""
    survey = surveyed(values[None], target, alpha)
    with counting(survey):
        return Picture(fit_arrays(values[None], target, alpha)[0], values.shape[:2], survey)


def surveyed(images: np.ndarray, target: Target, alpha: bool | None = None, channels: int | None = None) -> Survey:
    if images.dtype.kind not in "buif":
        raise Unreadable(f"it holds {images.dtype} values, not real numbers")
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        raise Unreadable("it holds NaN or infinity; replace those values, as numpy.nan_to_num does")
    if images.dtype.kind == "f" and max(-float(images.min()), float(images.max())) > NO_DATA:
        raise Unreadable("it marks missing data with a value near infinity; replace those values")
    if _has_alpha(images, alpha) and images.shape[3] == 4:
        images = images[..., :3]
    return Survey.of(images, channels or images.shape[3], target.resizes(images.shape[1:3]))


def fit_arrays(images: np.ndarray, target: Target, alpha: bool | None = None) -> np.ndarray:
    """NHWC, treated as the same images in files would be. Unless told, only 8-bit images have `alpha`."""
    own_size, own, alpha = images.shape[1:3], images.shape[3], _has_alpha(images, alpha)
    check_size(own_size, target)
    images, channels = _as_type(images, target), target.channels or (3 if own == 4 and alpha else own)
    size = target.size if target.resizes(own_size) else None
    if size is None and channels == own:
        return images
    is_picture = images.dtype == np.uint8 and not target.levels
    if is_picture and channels in (1, 3) and (alpha or own in (1, 3)):
        planar = images[..., 0] if own == 1 else images
        return np.stack([fit_picture(flattened(Image.fromarray(image)), size, channels) for image in planar])
    images = _with_channels(images, channels, alpha)
    if size is None:
        return images
    planes = [
        [_resized(plane, size, is_picture, bool(target.levels)) for plane in image]
        for image in np.moveaxis(images, 3, 1)
    ]
    return np.moveaxis(np.array(planes), 1, 3)


@contextlib.contextmanager
def counting(survey: Survey) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        error.survey = survey
        raise


def _has_alpha(images: np.ndarray, alpha: bool | None) -> bool:
    return images.dtype == np.uint8 and images.shape[3] in (2, 4) if alpha is None else alpha


def check_size(own_size: tuple[int, ...], target: Target) -> None:
    if target.crop and target.size and (own_size[0] < target.size[0] or own_size[1] < target.size[1]):
        raise Unreadable(f"at {own_size[0]}x{own_size[1]} it is smaller than a patch; lower data.image_size")


def _as_type(images: np.ndarray, target: Target) -> np.ndarray:
    own, wanted = images.dtype, np.dtype(target.dtype or images.dtype)
    if target.dtype is None or own == wanted:
        return images
    if own == np.uint8 and not target.levels:
        raise Unreadable(f"it is 8-bit, so its values are not in the units of {wanted} images")
    is_wide = own.kind in "iu" and own.itemsize > 2
    if wanted == np.uint8 and own.kind != "b" and not target.levels and not (is_wide and images.max() < 256):
        return to_8_bits(images)
    return _rounded(images, wanted)


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind not in "iu":
        return values.astype(dtype)
    return np.clip(np.rint(values, dtype=np.float64), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def to_8_bits(values: np.ndarray) -> np.ndarray:
    """Pillow's own conversion clips deep images at 255."""
    white = 1 if values.dtype.kind == "f" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise Unreadable(f"its values run from {values.min():g} to {values.max():g}, not within 0 to {white}")
    return np.rint(values * np.float32(255 / white)).astype(np.uint8)


def _with_channels(images: np.ndarray, channels: int, alpha: bool) -> np.ndarray:
    own, white = images.shape[3], np.iinfo(images.dtype).max if images.dtype.kind in "iu" else 1
    if channels == own:
        return images
    if own - alpha not in (1, 3) or channels not in (1, 3, 4):
        raise Unreadable(f"it has {own} channel(s), which can't be made into {channels}")
    colours = images[..., : own - alpha].astype(np.float32)
    opacity = images[..., -1:] if alpha else np.full_like(images[..., :1], white)
    if alpha and channels != 4:
        colours = white + (colours - white) * (opacity / white)
    if channels == 1 and colours.shape[3] == 3:
        colours = colours[..., :1] + ((colours - colours[..., :1]) @ LUMA)[..., None]  # so that grey stays exact
    elif channels > 1:
        colours = np.broadcast_to(colours, (*colours.shape[:3], 3))
    return _rounded(np.concatenate([colours, opacity], axis=3) if channels == 4 else colours, images.dtype)


def _resized(plane: np.ndarray, size: tuple[int, int], is_picture: bool, is_labels: bool) -> np.ndarray:
    if is_picture:
        return fit_picture(Image.fromarray(plane), size, 1)[..., 0]
    resampling = Image.Resampling.NEAREST if is_labels else Image.Resampling.BICUBIC
    resized = ImageOps.fit(Image.fromarray(plane.astype(np.float32)), size[::-1], resampling)
    return _rounded(np.clip(np.asarray(resized), plane.min(), plane.max()), plane.dtype)  # bicubic overshoots at edges


def flattened(
    image: Image.Image, to_srgb: ImageCms.ImageCmsTransform | None = None, keep_alpha: bool = False
) -> Image.Image:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if keep_alpha:
            return image
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert(to_srgb.input_mode if to_srgb else "L" if image.mode == "L" else "RGB")


def fit_picture(
    image: Image.Image, size: tuple[int, int] | None, channels: int, to_srgb: ImageCms.ImageCmsTransform | None = None
) -> np.ndarray:
    if size:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    if to_srgb:  # after shrinking, where it costs next to nothing
        alpha = image.getchannel("A") if image.mode == "RGBA" else None
        image = to_srgb.apply(image.convert(to_srgb.input_mode))
        if alpha:
            image.putalpha(alpha)
    return np.atleast_3d(np.asarray(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])))
