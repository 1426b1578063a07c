"""`ddpm vary`, `ddpm inpaint` and `ddpm interpolate`."""

from typing import Any

import ddpm
from ddpm.cli import options as shared
from ddpm.cli.options import Command, Options
from ddpm.data import writing
from ddpm.errors import UserError
from ddpm.io import files


class Vary(Command):
    """Draw variations of images."""

    required, inputs = ("ckpt",), "IMAGE..."

    def define(self, options: Options) -> None:
        shared.define_model(options)
        options.number(
            "strength", "How much of the noise schedule to apply: from near 0, a copy, to 1, a new image.", 0.4
        )
        options.whole("num", "Variations of each image.", 1)
        options.text("sampler", "As for `sample`, but no calibrated plan. Default: the model's own.")
        options.whole("steps", "Network calls an image. Default: the sampler's own.")
        shared.define_guidance(options)
        _define_shared(options, "varied.png")

    def run(self, options: Options, inputs: list[str]) -> None:
        settings = _checked(options) | options.pick("strength", "sampler", "guidance")
        ddpm.vary(shared.model(options), inputs, **settings)
        print(options.out)


class Inpaint(Command):
    """Paint part of an image anew."""

    required, inputs = ("ckpt", "mask"), "IMAGE..."

    def define(self, options: Options) -> None:
        shared.define_model(options)
        options.text("mask", "An image that is white where the model should paint and black elsewhere.")
        options.whole("num", "Versions of each image.", 1)
        options.whole("steps", "Noise levels to pass through. Default: 40.")
        options.whole("visits", "Network calls at each level. More give a better seam.", 4)
        shared.define_guidance(options)
        _define_shared(options, "inpainted.png")

    def run(self, options: Options, inputs: list[str]) -> None:
        settings = _checked(options) | options.pick("mask", "visits", "guidance")
        ddpm.inpaint(shared.model(options), inputs, **settings)
        print(options.out)


class Interpolate(Command):
    """Draw the images between two."""

    required, inputs = ("ckpt",), "FIRST SECOND"

    def define(self, options: Options) -> None:
        shared.define_model(options)
        options.whole(
            "time", "Mix the two noised images at this timestep, as the paper does. Default: invert both instead."
        )
        options.whole("num", "How many images, both ends included.", 9)
        options.whole("steps", "Network calls an image, each way. Default: 60, or 100 with --time.")
        _define_shared(options, "interpolated.png")

    def run(self, options: Options, inputs: list[str]) -> None:
        if len(inputs) != 2:
            raise UserError(f"`ddpm interpolate` takes two images, not {len(inputs)}. Quote a path that has spaces.")
        settings = _checked(options) | options.pick("time")
        ddpm.interpolate(shared.model(options), inputs[0], inputs[1], **settings)
        print(options.out)


def _define_shared(options: Options, out: str) -> None:
    options.text("label", "For a model with classes: a name or number. Default: no class.")
    options.whole("seed", "Chooses the noise.", 0)
    shared.define_pictures(options, out)
    shared.define_devices(options)


def _checked(options: Options) -> dict[str, Any]:
    writing.check_output(files.normalise(options.out), options.overwrite)
    return options.pick("num", "steps", "seed", "out", "overwrite") | {"labels": options.label}
