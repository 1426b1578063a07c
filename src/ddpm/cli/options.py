"""Every flag's type and meaning. Its default and its checks are those of the Python function that it is passed to."""

from collections.abc import Callable
from typing import NamedTuple, get_args

from absl import flags

from ddpm.config.schema import SAMPLER_NAMES, GridName, Metric
from ddpm.errors import UserError

TEXT, TEXTS, SWITCH = flags.DEFINE_string, flags.DEFINE_multi_string, flags.DEFINE_boolean
WHOLE, NUMBER = flags.DEFINE_integer, flags.DEFINE_float


class Flag(NamedTuple):
    define: Callable
    help: str


FLAGS = {
    "batch_size": Flag(WHOLE, "The most images a replica takes at once. Lower it if memory runs out."),
    "channels": Flag(WHOLE, "1 for grey, 3 for colour, 4 with transparency. Default: the data's."),
    "ckpt": Flag(TEXT, "A run folder, a checkpoint, an export, a TF1 checkpoint, a diffusers folder or a Hub id."),
    "code": Flag(TEXT, "A Python file to import first, which registers your own network or loss with Keras."),
    "config": Flag(TEXT, "A YAML file, or a preset's name such as quickstart."),
    "cores_per_replica": Flag(WHOLE, "Split each image across this many TPU cores."),
    "cpu_replicas": Flag(WHOLE, "Split the CPU into this many replicas, to rehearse a distributed run."),
    "data": Flag(TEXT, "The images: a folder, archive, array file, volume, shards or tensorflow-datasets name."),
    "dry_run": Flag(SWITCH, "Check everything, take a few steps, and print the run's time, memory and disk."),
    "exact": Flag(SWITCH, "Sum bits/dim over every timestep instead of estimating it."),
    "features": Flag(TEXT, "inception, dinov2, or the Inception graph's file. Default: evaluate.features."),
    "format": Flag(TEXT, "ddpm, diffusers, or saved_model, which has the sampler below built in."),
    "frames": Flag(WHOLE, "Show each image as it forms, at this many moments. Default: only in a .gif, at up to 50."),
    "grid": Flag(TEXT, f"The timesteps to visit: {', '.join(get_args(GridName))}. Default: the sampler's own."),
    "guidance": Flag(NUMBER, "With classes: 1 is plain, and more follows the label harder. Default: the model's own."),
    "image_size": Flag(TEXT, "One side, or HEIGHTxWIDTH. Default: the model's own size, or else the images'."),
    "init_from": Flag(TEXT, "Start from the weights of anything that --ckpt takes."),
    "json": Flag(SWITCH, "Print one JSON object for each evaluation instead of a table."),
    "label": Flag(TEXT, "For a model with classes: a name or number. Default: no class."),
    "mask": Flag(TEXT, "An image that is white where the model should paint and black elsewhere."),
    "metrics": Flag(TEXT, f"Any of {','.join(get_args(Metric))}. Default: evaluate.metrics."),
    "num": Flag(WHOLE, "How many results for each input image."),
    "out": Flag(TEXT, "A .png grid, a .gif, an .npz file or a folder."),
    "overwrite": Flag(SWITCH, "Replace the output. In a folder, that is only what ddpm wrote."),
    "precision": Flag(TEXT, "float32 or bfloat16. Default: the model's own."),
    "profile": Flag(SWITCH, "Record a second of training for TensorBoard's profiler."),
    "reference": Flag(TEXT, "Real images, or an .npz of mu and sigma. Default: the run's own data."),
    "sampler": Flag(TEXT, f"{', '.join(SAMPLER_NAMES)}, or a calibrated plan's file. Default: the model's own."),
    "samples": Flag(TEXT, "Images to score in place of a model's: a folder, an .npz file or any other source."),
    "save_stats": Flag(TEXT, "Write the reference's mu and sigma to this .npz file."),
    "seed": Flag(WHOLE, "Chooses the noise."),
    "set": Flag(TEXTS, "Change a setting, as key=value. Repeatable."),
    "share_until": Flag(WHOLE, "All samples follow the same path down to this timestep, and then part ways."),
    "split": Flag(TEXT, "Which split to read, if the source has splits, or `all` for a whole folder."),
    "steps": Flag(WHOLE, "Network calls an image. Default: the sampler's own."),
    "strength": Flag(NUMBER, "How much of the noise schedule to apply: from near 0, a copy, to 1, a new image."),
    "tfds_dir": Flag(TEXT, "The tensorflow-datasets data folder."),
    "time": Flag(WHOLE, "Mix the two noised images at this timestep, as the paper does. Default: invert both instead."),
    "tpu": Flag(TEXT, "This TPU VM's name, `local`, or a pod's grpc:// addresses."),
    "validation": Flag(TEXT, "Held-out real images. Default: the run's own, unless --reference is given."),
    "visits": Flag(WHOLE, "Network calls at each level. More give a better seam."),
    "watch": Flag(SWITCH, "Score each checkpoint of a running job, until its last."),
    "weights": Flag(TEXT, "ema, the averaged weights, or raw. A published diffusers model has only one set."),
    "workdir": Flag(TEXT, "The run's folder. Default: runs/<config name>."),
}
# The flags whose Python argument has another name.
ARGUMENTS = {"ckpt": "model", "label": "labels", "set": "overrides"}
# Groups of flags that several commands share.
DEVICES, LOADING = "tpu cores_per_replica cpu_replicas", "weights image_size precision batch_size"
SAMPLER = "sampler steps grid guidance"


def image_size(text: str) -> tuple[int, int]:
    sides = text.lower().replace(",", "x").split("x")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise UserError(f"--image_size takes one side or HEIGHTxWIDTH, as in 64 or 48x64, not '{text}'.")
    return int(sides[0]), int(sides[-1])
