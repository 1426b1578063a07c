"""Colour profiles. Models see sRGB, so a picture in another colour space is converted to it."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def transform_for(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """None if the image is in sRGB already, or has a profile that a viewer would ignore."""
    profile = image.info.get("icc_profile")
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode.startswith(("1", "L", "I", "F")) else "RGB"
    return _transform(profile, mode) if isinstance(profile, bytes) else None


@functools.lru_cache(maxsize=64)
def _transform(content: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        if MODES.get(profile.profile.xcolor_space.strip()) != mode:
            return None
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    # There are many sRGB profiles, and they differ by rounding, which must not move a pixel.
    colours = Image.fromarray((np.indices((16, 16, 16)) * 17).astype(np.uint8).reshape(3, 64, 64).T).convert(mode)
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
