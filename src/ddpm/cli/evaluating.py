"""`ddpm evaluate`."""

import json
import os
from collections.abc import Iterable
from typing import Any

import ddpm
from ddpm.api.evaluating import check_settings
from ddpm.cli import options as shared
from ddpm.cli.options import Command, Options
from ddpm.config.schema import SAMPLER_SETTINGS
from ddpm.errors import UserError

IDLE_FLAGS = {
    "watch": ("samples", "save_stats", "overwrite", "precision", "image_size"),
    "samples": ("weights", "precision", "batch_size"),
}


class Evaluate(Command):
    """Score a model, or a set of images."""

    def define(self, options: Options) -> None:
        shared.define_model(options)
        options.text("samples", "Images to score in place of a model's: a folder, an .npz file or any other source.")
        options.text("reference", "Real images, or an .npz of mu and sigma. Default: the run's own data.")
        options.text("validation", "Held-out real images. Default: the run's own, unless --reference is given.")
        options.text("metrics", "Any of fid,is,kid,precision,recall,bpd,loss,nearest. Default: evaluate.metrics.")
        options.text("features", "inception, dinov2, or the Inception graph's file. Default: evaluate.features.")
        options.whole("num", "How many samples to score. Default: evaluate.num, or all of --samples.")
        shared.define_sampler(options)
        shared.define_seed(options, None)
        options.switch("exact", "Sum bits/dim over every timestep instead of estimating it.")
        options.switch("watch", "Score each checkpoint of a running job, until its last.")
        options.switch("json", "Print one JSON object for each evaluation instead of a table.")
        options.text("out", "The folder for JSON, pictures and TensorBoard. Default: the run's evaluation folder.")
        options.text("save_stats", "Write the reference's mu and sigma to this .npz file.")
        options.switch("overwrite", "Measure again what was measured before, and replace --save_stats.")
        shared.define_devices(options)

    def run(self, options: Options, inputs: list[str]) -> None:
        settings: dict[str, Any] = options.pick("features", "num", *SAMPLER_SETTINGS, "seed") | {
            "exact": options.exact or None
        }
        check_settings(options.metrics, settings)
        if bool(options.ckpt) == bool(options.samples):
            raise UserError("Give either --ckpt or --samples.")
        for mode, others in IDLE_FLAGS.items():
            if options[mode].value and (idle := [flag for flag in others if options[flag].present]):
                raise UserError(f"--{idle[0]} doesn't go with --{mode}. Leave one of them out.")
        settings |= options.pick("metrics", "reference", "validation", "out") | {"strategy": shared.strategy(options)}
        from ddpm.evaluation.report import table

        if options.watch:
            evaluations: Iterable[dict[str, Any]] = ddpm.watch(
                options.ckpt, **options.pick("weights", "batch_size"), **settings
            )
        else:
            model = shared.model(options) if options.ckpt else None
            if model and model.origin.run and options.out is None:
                settings["out"] = os.path.join(model.origin.run, "evaluation")
            settings |= options.pick("samples", "save_stats", "overwrite")
            evaluations = [ddpm.evaluate(model, image_size=None if model else shared.image_size(options), **settings)]
        for results in evaluations:
            print(json.dumps(results) if options.json else table(results) + "\n" * options.watch, flush=True)
