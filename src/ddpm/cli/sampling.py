"""`ddpm sample` and `ddpm calibrate`."""

import ddpm
from ddpm.api.sampling import check_calibration
from ddpm.cli import options as shared
from ddpm.cli.options import Command, Options
from ddpm.config.schema import MAX_SAMPLES, SAMPLER_SETTINGS
from ddpm.data import writing
from ddpm.errors import check_whole
from ddpm.io import files


class Sample(Command):
    """Draw images from a model."""

    required = ("ckpt",)

    def define(self, options: Options) -> None:
        shared.define_model(options)
        options.whole("num", "How many images.", 16)
        options.text("label", "For a model with classes: names or numbers, with commas, taken in turn. Default: all.")
        shared.define_sampler(options)
        shared.define_seed(options)
        options.whole(
            "frames", "Show each image as it forms, at this many moments. Default: only in a .gif, at up to 50."
        )
        options.whole("share_until", "All samples share one latent down to this timestep, and part ways there.")
        shared.define_pictures(options, "samples.png")
        shared.define_devices(options)

    def run(self, options: Options, inputs: list[str]) -> None:
        check_whole("--num", options.num, 1, MAX_SAMPLES)
        writing.check_output(files.normalise(options.out), options.overwrite)
        settings = options.pick("num", *SAMPLER_SETTINGS, "seed", "frames", "share_until", "overwrite")
        ddpm.save_samples(shared.model(options), options.out, labels=options.label, **settings)
        print(options.out)


class Calibrate(Command):
    """Fit a few-step sampler to one model."""

    required = ("ckpt",)

    def define(self, options: Options) -> None:
        shared.define_model(options)
        options.whole("steps", "Network calls an image.", 10)
        shared.define_guidance(options)
        options.whole("seed", "Chooses the noises to fit on.", 0)
        options.text("out", "The plan's .json file, for `sample --sampler`.", "plan.json")
        shared.define_overwrite(options)
        shared.define_devices(options)

    def run(self, options: Options, inputs: list[str]) -> None:
        check_calibration(files.normalise(options.out), options.steps, options.overwrite)
        report = ddpm.calibrate(
            shared.model(options), options.out, **options.pick("steps", "seed", "guidance", "overwrite")
        )
        print(f"Sampling error in grey levels, at {options.steps} calls, on {report['held_out_noises']} unseen noises:")
        print(f"{report['default_error']:7.2f}  adams, the default sampler\n{report['error']:7.2f}  {options.out}")
