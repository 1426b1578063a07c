"""The authors' TensorFlow 1 checkpoints. The architecture is read from the weights."""

import math
import os
import re
from typing import Any

import numpy as np
import tensorflow as tf

from ddpm.config import Config, validate
from ddpm.errors import UserError, first_line, option
from ddpm.formats.stored import Stored, Weights, read_settings
from ddpm.io import files
from ddpm.model import Origin

EMA_SUFFIX = "/ExponentialMovingAverage"
IMAGE_SIZES = {"cifar10": 32, "celebahq256": 256, "lsun": 256}
RENAMES = [
    (r"^model/", ""),
    (r"^temb/dense0", "time/dense1"),
    (r"^temb/dense1", "time/dense2"),
    (r"^mid/(block|attn)_1", r"middle/\1_0"),
    (r"^mid/block_2", "middle/block_1"),
    (r"^(down|up)_", r"\1/"),
    (r"block_(\d+)", r"\1"),
    (r"attn_(\d+)", r"\1/attention"),
    (r"(down|up)sample/conv", "resample"),
]
PARTS = {
    "W": "kernel",
    "b": "bias",
    "gamma": "scale",
    "beta": "bias",
    "temb_proj": "time",
    "nin_shortcut": "shortcut",
    "q": "query",
    "k": "key",
    "v": "value",
    "proj_out": "project",
}


def find(path: str) -> str | None:
    """The checkpoint prefix meant by a folder (its newest), a prefix, or one of a checkpoint's files."""
    if files.is_folder(path):
        prefixes = [name.removesuffix(".index") for name in files.names_in(path) if name.endswith(".index")]
        newest = max(prefixes, key=lambda name: [int(number) for number in re.findall(r"\d+", name)], default=None)
        return newest and os.path.join(path, newest)
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)
    return prefix if files.exists(f"{prefix}.index") else None


def read(prefix: str, weights: Weights, image_size: int | tuple[int, int] | None) -> Stored:
    suffix = EMA_SUFFIX if weights == "ema" else ""
    try:
        reader = tf.train.load_checkpoint(prefix)
        stored = reader.get_variable_to_shape_map()
        names = [name for name in stored if re.fullmatch(r"model/.*/(W|b|gamma|beta)", name)]
        if "model/conv_in/W" not in names:
            raise UserError(f"'{prefix}' is a TensorFlow checkpoint, but not of the DDPM authors' network.")
        if f"model/conv_in/W{suffix}" not in stored:
            raise UserError(f"'{prefix}' holds no moving average. Ask for the raw weights.")
        arrays = {_our_name(name): reader.get_tensor(name + suffix) for name in names}
        step = int(reader.get_tensor("global_step")) if "global_step" in stored else None
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
        raise UserError(f"Can't read the checkpoint '{prefix}' ({first_line(error)}). Get a fresh copy.") from None

    kwargs_path = os.path.join(os.path.dirname(prefix), "kwargs.json")
    kwargs = read_settings(kwargs_path) if files.exists(kwargs_path) else {}
    image_size = IMAGE_SIZES.get(re.split(r"[_/:]", str(kwargs.get("dataset")))[0], image_size)
    if image_size is None:
        raise UserError(f"'{prefix}' doesn't say what size its images are. Give {option.image_size}.")
    origin = Origin(prefix, weights, step, files=(f"{files.absolute(prefix)}.*", files.absolute(kwargs_path)))
    return Stored(validate(Config, _settings(arrays, kwargs, image_size)), arrays, origin)


def _our_name(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return ".".join(PARTS.get(part, part) for part in name.split("/"))


def _settings(arrays: dict[str, np.ndarray], kwargs: dict[str, Any], image_size: Any) -> dict[str, Any]:
    _, _, folded_channels, width = arrays["conv_in.kernel"].shape
    block_size = kwargs.get("block_size") or math.isqrt(folded_channels // (1 if folded_channels % 3 else 3))
    levels = range(sum(bool(re.fullmatch(r"down\.\d+\.0\.conv1\.bias", name)) for name in arrays))
    learned = arrays["conv_out.bias"].size == 2 * folded_channels
    # The authors' CIFAR-10 script samples with the large variance, and their 256 px scripts with the small.
    variance = "learned" if learned else "fixedlarge" if np.max(image_size) <= 32 else "fixedsmall"
    schedule = kwargs.get("beta_schedule", "linear")
    beta_range = (kwargs.get("beta_start", 1e-4), kwargs.get("beta_end", 0.02))
    return {
        "data": {"image_size": image_size, "channels": folded_channels // block_size**2},
        "model": {
            "width": width,
            "multipliers": [arrays[f"down.{level}.0.conv1.bias"].size / width for level in levels],
            "blocks": sum(bool(re.fullmatch(r"down\.0\.\d+\.conv1\.bias", name)) for name in arrays),
            "attention_levels": [level for level in levels if f"down.{level}.0.attention.norm.bias" in arrays],
            "groups": 32,
            "dropout": kwargs.get("dropout", 0.0),
            "block_size": block_size,
        },
        "diffusion": {
            "schedule": schedule,
            "timesteps": kwargs.get("num_diffusion_timesteps", 1000),
            "beta_range": None if schedule == "jsd" else beta_range,
            "prediction": kwargs.get("model_mean_type", "eps"),
            "variance": kwargs.get("model_var_type", variance),
            "loss": "kl" if learned or kwargs.get("loss_type") == "kl" else "mse",
        },
    }
