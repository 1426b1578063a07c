"""What a command is, and the flags that several share."""

import abc
from typing import Any, get_args

from absl import flags

import ddpm
from ddpm.config.schema import SAMPLER_NAMES, GridName
from ddpm.errors import UserError


class Options(flags.FlagValues):
    """One command's flags. They are its own, so that nothing is added to absl's global ones."""

    def text(self, name: str, description: str, default: str | None = None) -> None:
        flags.DEFINE_string(name, default, description, flag_values=self)

    def texts(self, name: str, description: str) -> None:
        flags.DEFINE_multi_string(name, [], description, flag_values=self)

    def whole(self, name: str, description: str, default: int | None = None) -> None:
        flags.DEFINE_integer(name, default, description, flag_values=self)

    def number(self, name: str, description: str, default: float | None = None) -> None:
        flags.DEFINE_float(name, default, description, flag_values=self)

    def switch(self, name: str, description: str) -> None:
        flags.DEFINE_boolean(name, False, description, flag_values=self)

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self[name].value for name in names}


class Command(abc.ABC):
    required: tuple[str, ...] = ()
    inputs = ""
    """How the usage line names the arguments that follow no flag, if the command takes any."""

    @abc.abstractmethod
    def define(self, options: Options) -> None: ...

    @abc.abstractmethod
    def run(self, options: Options, inputs: list[str]) -> None: ...


def define_devices(options: Options) -> None:
    options.text("tpu", "This TPU VM's name, `local`, or a pod's grpc:// addresses.")
    options.whole("cores_per_replica", "Split each image across this many TPU cores.", 1)
    options.whole("cpu_replicas", "Split the CPU into this many replicas, to rehearse a distributed run.")


def define_model(options: Options) -> None:
    options.text("ckpt", "A run folder, a checkpoint, an export, a TF1 checkpoint, a diffusers folder or a Hub id.")
    options.text("weights", "ema or raw. A published diffusers model has only one set.", "ema")
    options.text("image_size", "One side, or HEIGHTxWIDTH, in place of the size that the model records, if any.")
    options.text("precision", "float32 or bfloat16. Default: the model's own.")
    options.whole("batch_size", "The most images a replica takes at once. Lower it if memory runs out.")


def define_sampler(options: Options) -> None:
    options.text("sampler", f"{', '.join(SAMPLER_NAMES)}, or a calibrated plan's file. Default: the model's own.")
    options.whole("steps", "Network calls an image. Default: the sampler's own.")
    options.text("grid", f"The timesteps to visit: {', '.join(get_args(GridName))}. Default: the sampler's own.")
    define_guidance(options)


def define_guidance(options: Options) -> None:
    options.number(
        "guidance", "For a model with classes: 1 is plain, and more follows the label harder. Default: the model's own."
    )


def define_seed(options: Options, default: int | None = 0) -> None:
    options.whole("seed", "Image i depends only on this and i.", default)


def define_pictures(options: Options, default: str) -> None:
    options.text("out", "A .png grid, a .gif, an .npz file or a folder.", default)
    options.switch("overwrite", "Replace the output. In a folder, that is the numbered images that ddpm wrote.")


def define_overwrite(options: Options) -> None:
    options.switch("overwrite", "Replace the output if it exists.")


def strategy(options: Options) -> Any:
    return ddpm.strategy(options.tpu, options.cpu_replicas, options.cores_per_replica)


def model(options: Options) -> Any:
    settings = options.pick("weights", "precision", "batch_size")
    return ddpm.load(options.ckpt, image_size=image_size(options), **settings, strategy=strategy(options))


def image_size(options: Options) -> tuple[int, int] | None:
    if options.image_size is None:
        return None
    sides = options.image_size.lower().replace(",", "x").split("x")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise UserError(f"--image_size takes one side or HEIGHTxWIDTH, as in 64 or 48x64, not '{options.image_size}'.")
    return int(sides[0]), int(sides[-1])
