"""diffusers' DDPM pipelines, from a folder or the Hugging Face Hub, read without PyTorch."""

import os
import re
from typing import Any

import numpy as np

from ddpm.errors import UserError
from ddpm.formats import torch_files
from ddpm.formats.diffusers_config import UNET_DEFAULTS, check_scheduler_class, to_config
from ddpm.formats.stored import Stored, Weights, read_settings, unsupported
from ddpm.io import files, hub
from ddpm.model import Origin

WEIGHT_FILES = ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"]
# Where the training script of diffusers keeps the averaged weights, beside the raw ones in `unet`.
EMA_FOLDER = "unet_ema"
RENAMES = [
    (r"^time_embedding\.linear_", "time.dense"),
    (r"^mid_block", "middle"),
    (r"^down_blocks", "down"),
    (r"\.resnets\.", "."),
    (r"\.attentions\.(\d+)", r".\1.attention"),
    (r"\.(down|up)samplers\.0\.conv", ".resample"),
    (r"\.to_out\.0", ".project"),
]
PARTS = {
    "conv_norm_out": "norm_out",
    "time_emb_proj": "time",
    "conv_shortcut": "shortcut",
    "group_norm": "norm",
    "to_q": "query",
    "to_k": "key",
    "to_v": "value",
    "proj_attn": "project",
}


def find(path: str) -> str | None:
    names = "model_index.json", "config.json", "unet", EMA_FOLDER
    return path if any(files.exists(os.path.join(path, name)) for name in names) else None


def read(source: str, weights: Weights = "ema", image_size: Any = None, from_hub: bool = False) -> Stored:
    folder = hub.download(source, ["*.json"]) if from_hub else source
    index = os.path.join(folder, "model_index.json")
    listed = read_settings(index) if files.exists(index) else {}
    components = {name: kind for name, kind in listed.items() if not name.startswith("_")}
    if not set(components) <= {"unet", "scheduler"}:
        raise unsupported(source, "list of components", list(components), "a unet with a scheduler")
    has_both = files.is_folder(os.path.join(folder, EMA_FOLDER))
    averaged = has_both and weights == "ema"
    unet_config = _first(
        source, folder, [f"{EMA_FOLDER}/config.json"] if averaged else ["unet/config.json", "config.json"]
    )
    unet = read_settings(os.path.join(folder, unet_config))
    if "_class_name" not in unet:
        raise UserError(f"'{source}' is not a diffusers model. Give one such as google/ddpm-cifar10-32, or a run.")
    if unet["_class_name"] != "UNet2DModel":
        raise unsupported(source, "_class_name", unet["_class_name"], "'UNet2DModel'")
    places = [f"{place}scheduler_config.json" for place in ("scheduler/", "", "../scheduler/")]
    scheduler_config = _first(source, folder, places)
    config = to_config(source, unet, read_settings(os.path.join(folder, scheduler_config)), image_size)
    if "scheduler" in components:  # diffusers goes by this name, not by the scheduler's own file
        check_scheduler_class(source, components["scheduler"][-1])

    # The weights are fetched only once the model is known to fit.
    candidates = [os.path.join(os.path.dirname(unet_config), name) for name in WEIGHT_FILES]
    for name in candidates if from_hub else []:
        folder = hub.download(source, [name])
        if files.exists(os.path.join(folder, name)):
            break
    weight_file = _first(source, folder, candidates)
    theirs = torch_files.read(os.path.join(folder, weight_file))
    arrays = dict(_convert(name, array, len(config.model.multipliers)) for name, array in theirs.items())
    if (UNET_DEFAULTS | unet)["flip_sin_to_cos"] and "time.dense1.kernel" in arrays:
        arrays["time.dense1.kernel"] = _swap_halves(arrays["time.dense1.kernel"])
    names = "model_index.json", unet_config, scheduler_config, weight_file
    read_from = tuple(files.absolute(os.path.join(folder, name)) for name in names)
    return Stored(config, arrays, Origin(source, weights if has_both else None, files=read_from))


def our_name(name: str, levels: int) -> str:
    """Up to the final `.weight` or `.bias`."""
    name = re.sub(r"^up_blocks\.(\d+)", lambda match: f"up.{levels - 1 - int(match[1])}", name)
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return ".".join(PARTS.get(part, part) for part in name.split("."))


def _convert(name: str, array: np.ndarray, levels: int) -> tuple[str, np.ndarray]:
    layer, _, kind = name.rpartition(".")
    if kind == "weight":
        kind = "scale" if array.ndim == 1 else "kernel"
    if array.shape[2:] == (1, 1):
        array = array[:, :, 0, 0]
    return f"{our_name(layer, levels)}.{kind}", array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T


def _swap_halves(kernel: np.ndarray) -> np.ndarray:
    """Rows for [cos, sin] become rows for [sin, cos]."""
    half = len(kernel) // 2
    return np.concatenate([kernel[half : 2 * half], kernel[:half], kernel[2 * half :]])


def _first(source: str, folder: str, names: list[str]) -> str:
    for name in names:
        if files.exists(os.path.join(folder, name)):
            return name
    raise UserError(f"'{source}' has no {names[0]}. Give a whole diffusers pipeline, as `save_pretrained` writes it.")
