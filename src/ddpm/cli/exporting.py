"""`ddpm export`."""

import ddpm
from ddpm.api.exporting import check_export
from ddpm.cli import options as shared
from ddpm.cli.options import Command, Options
from ddpm.config.schema import SAMPLER_SETTINGS
from ddpm.io import files


class Export(Command):
    """Write a model in a form to pass on."""

    required = ("ckpt", "out")

    def define(self, options: Options) -> None:
        shared.define_model(options)
        options.text("format", "ddpm, diffusers, or saved_model, which has the sampler below built in.", "ddpm")
        options.text("out", "The folder to write.")
        shared.define_sampler(options)
        shared.define_overwrite(options)
        shared.define_devices(options)

    def run(self, options: Options, inputs: list[str]) -> None:
        sampler = options.pick(*SAMPLER_SETTINGS)
        check_export(files.normalise(options.out), options.format, options.overwrite, *sampler.values())
        ddpm.export(shared.model(options), options.out, options.format, overwrite=options.overwrite, **sampler)
        print(options.out)
