"""Our models as diffusers' `DDPMPipeline` folders, written without PyTorch."""

import json
import os
import re
from typing import Any

import numpy as np
import safetensors.numpy

from ddpm.config import Config
from ddpm.data.values import Values
from ddpm.diffusion.schedule import PAPER_BETA_RANGE, PAPER_TIMESTEPS
from ddpm.errors import UserError
from ddpm.formats.diffusers_config import DOWN_BLOCKS, PADDINGS, PREDICTIONS, SCHEDULES, VARIANCES
from ddpm.formats.diffusers_model import WEIGHT_FILES
from ddpm.io import files
from ddpm.model import DiffusionModel

RENAMES = [
    (r"^time\.dense", "time_embedding.linear_"),
    (r"^norm_out", "conv_norm_out"),
    (r"^(down|up)\.(\d+)\.resample", r"\1.\2.\1samplers.0.conv"),
    (r"\.(\d+)\.attention", r".attentions.\1"),
    (r"^(middle|down\.\d+|up\.\d+)\.(\d+)", r"\1.resnets.\2"),
    (r"^middle", "mid_block"),
    (r"^down", "down_blocks"),
    (r"\.time$", ".time_emb_proj"),
    (r"\.shortcut$", ".conv_shortcut"),
    (r"\.norm$", ".group_norm"),
    (r"\.(q|k|v)(uery|ey|alue)$", r".to_\1"),
    (r"\.project$", ".to_out.0"),
]
# The first release with every setting and weight name that is written here.
VERSION = {"_diffusers_version": "0.24.0"}
FILES = ("model_index.json", "scheduler/scheduler_config.json", "unet/config.json", f"unet/{WEIGHT_FILES[0]}")
SIGNATURE = b'"_exported_by": "ddpm"'


def write(folder: str, model: DiffusionModel) -> None:
    _check_expressible(model.config)
    levels = len(model.config.model.multipliers)
    weights = dict(_convert(name, weight.numpy(), levels) for name, weight in model.named_weights().items())
    parts = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"]}
    settings = {
        "unet/config.json": _unet_settings(model.config),
        "scheduler/scheduler_config.json": _scheduler_settings(model),
        "model_index.json": {"_class_name": "DDPMPipeline", "_exported_by": "ddpm", **parts},
    }
    files.write(os.path.join(folder, "unet", WEIGHT_FILES[0]), safetensors.numpy.save(weights, {"format": "pt"}))
    for name, content in settings.items():
        files.write(os.path.join(folder, name), json.dumps(VERSION | content, indent=1).encode())


def _check_expressible(config: Config) -> None:
    model, diffusion, halvings = config.model, config.diffusion, 2 ** (len(config.model.multipliers) - 1)
    obstacles = {
        f"your own network ({model.network})": model.network != "unet",
        "model.conditional (DDPMPipeline passes no labels)": model.conditional,
        f"images of {Values.of(config.data)}": not Values.of(config.data).are_pictures,
        f"model.block_size {model.block_size}": model.block_size > 1,
        "model.multipliers that don't start with 1": model.level_widths[0] != model.width,
        f"an odd model.width ({model.width})": model.width % 2,
        f"a data.image_size that {halvings} doesn't divide": any(side % halvings for side in config.data.image_size),
        f"diffusion.prediction '{diffusion.prediction}'": diffusion.prediction not in PREDICTIONS.values(),
        f"diffusion.variance '{diffusion.variance}'": diffusion.variance not in VARIANCES.values(),
    }
    if found := [name for name, present in obstacles.items() if present]:
        raise UserError(f"diffusers can't express {' or '.join(found)}. Use the format ddpm or saved_model.")


def _theirs(table: dict[Any, str], ours: str) -> Any:
    return next(name for name, meaning in table.items() if meaning == ours)


def _unet_settings(config: Config) -> dict[str, Any]:
    model, (height, width, channels) = config.model, config.data.shape
    down = ["Attn" * (level in model.attention_levels) + "DownBlock2D" for level in range(len(model.multipliers))]
    return {
        "_class_name": "UNet2DModel",
        "sample_size": height if height == width else [height, width],
        "in_channels": channels,
        "out_channels": channels * (2 if config.diffusion.learns_variance else 1),
        "block_out_channels": model.level_widths,
        "layers_per_block": model.blocks,
        "down_block_types": down,
        "up_block_types": [DOWN_BLOCKS[kind] for kind in reversed(down)],
        "attention_head_dim": model.head_channels,
        "norm_num_groups": model.norm_groups,
        "norm_eps": model.norm_epsilon,
        "dropout": model.dropout,
        "downsample_padding": _theirs(PADDINGS, model.downsample_padding),
        "freq_shift": model.frequency_shift,
        "flip_sin_to_cos": False,
    }


def _scheduler_settings(model: DiffusionModel) -> dict[str, Any]:
    diffusion = model.config.diffusion
    resampled = diffusion.schedule != "cosine" and not diffusion.beta_range and diffusion.timesteps != PAPER_TIMESTEPS
    if diffusion.schedule in SCHEDULES.values() and not resampled:
        first, last = diffusion.beta_range or PAPER_BETA_RANGE
        betas = {"beta_schedule": _theirs(SCHEDULES, diffusion.schedule), "beta_start": first, "beta_end": last}
        betas["rescale_betas_zero_snr"] = diffusion.zero_terminal_snr
    else:
        betas = {"trained_betas": model.schedule.betas.tolist()}
    return {
        "_class_name": "DDPMScheduler",
        "num_train_timesteps": diffusion.timesteps,
        **betas,
        "prediction_type": _theirs(PREDICTIONS, diffusion.prediction),
        "variance_type": _theirs(VARIANCES, diffusion.variance),
        "clip_sample": model.config.sample.clip,
    }


def _convert(name: str, array: np.ndarray, levels: int) -> tuple[str, np.ndarray]:
    layer, _, kind = name.rpartition(".")
    for pattern, replacement in RENAMES:
        layer = re.sub(pattern, replacement, layer)
    layer = re.sub(r"^up\.(\d+)", lambda match: f"up_blocks.{levels - 1 - int(match[1])}", layer)
    if name.endswith("shortcut.kernel"):
        array = array[None, None]
    array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
    return f"{layer}.{'bias' if kind == 'bias' else 'weight'}", np.ascontiguousarray(array)
