"""Refusing work that can't fit in this machine's memory. A CPU that runs out gives no error: the process is killed.

The estimates are lower bounds, so nothing that would fit is refused.
"""

import math
import os

from ddpm.config import Config
from ddpm.errors import UserError

FLOAT = 4
# The weights, their gradients and their averages, and at least one number from the optimizer.
TRAINING_COPIES = 4
# Whatever the microbatch: the pixels that are read ahead and, on a CPU, the float32 images, flips and noise.
BATCH_BYTES_A_VALUE = {"CPU": 16, "GPU": 6, "TPU": 6}


def check_training(config: Config, device_kind: str, batch: int, microbatch: int) -> None:
    """`batch` is this process's share."""
    pixels = batch * math.prod(config.data.shape) * BATCH_BYTES_A_VALUE[device_kind]
    _check(pixels, f"A batch of {config.train.batch_size:,}", "train.batch_size or data.image_size")
    if device_kind == "CPU":
        _check(TRAINING_COPIES * FLOAT * fewest_weights(config), "Training this network", "model.width")
        # A block keeps its input and, unless it is recomputed, the input of each convolution and normalisation.
        kept = (2 * config.model.blocks + 1) * (1 if config.model.recompute else 4)
        # Attention's weights are held together with their gradient.
        each = _image_bytes(config, kept, attention_maps=2)
        _check_activations(config, microbatch, each, "train.microbatch_size", "data.image_size")


def check_inference(config: Config, device_kind: str, batch: int) -> None:
    if device_kind == "CPU":
        each = _image_bytes(config, config.model.blocks + 1, attention_maps=1)
        _check_activations(config, batch, each, "--batch_size", "--image_size")


def fewest_weights(config: Config) -> int:
    """Two square 3x3 kernels in each block on the way up and in the middle, and one on the way down."""
    model = config.model
    kernels = sum((3 * model.blocks + 2) * width**2 for width in model.level_widths) + 4 * model.level_widths[-1] ** 2
    return 9 * kernels


def _image_bytes(config: Config, kept_a_level: int, attention_maps: int) -> int:
    model = config.model
    pixels = [math.prod(config.data.image_size) // model.block_size**2 // 4**n for n in range(len(model.multipliers))]
    values = kept_a_level * sum(count * width for count, width in zip(pixels, model.level_widths, strict=True))
    attention = attention_maps * max(pixels[level] for level in (*model.attention_levels, -1)) ** 2
    return (FLOAT if model.precision == "float32" else FLOAT // 2) * max(values, attention)


def _check_activations(config: Config, images: int, each: int, batch_name: str, size_name: str) -> None:
    _check(each, f"One image of {'x'.join(map(str, config.data.image_size))}", size_name)
    _check(images * each, f"Taking {images:,} images at once", batch_name)


def _check(needed: int, what: str, setting: str) -> None:
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise UserError(
            f"{what} needs at least {needed / 1e9:,.0f} GB of memory, and this machine has {memory / 1e9:,.0f} GB. "
            f"Lower {setting}."
        )
