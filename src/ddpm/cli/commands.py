"""Every command: the Python function that it calls, its flags, and what it prints."""

import functools
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ddpm
from ddpm.api import deferred
from ddpm.api.training import run_folder
from ddpm.cli.options import DEVICES, LOADING, SAMPLER
from ddpm.errors import UserError

Given = dict[str, Any]
"""The flags that were typed, under the names of their Python arguments."""

IDLE_FLAGS = {
    "watch": ("samples", "save_stats", "overwrite", "precision", "image_size"),
    "samples": ("weights", "precision", "batch_size"),
}


def _take(given: Given, names: str) -> Given:
    return {name: given.pop(name) for name in names.split() if name in given}


def _strategy(given: Given) -> Any:
    """It is made on first use. The user's code is run after that, as its imports would fix TensorFlow's devices."""

    def make(code: str | None = None, **devices: Any) -> Any:
        strategy = ddpm.strategy(**devices)
        if code is not None:
            spec = importlib.util.spec_from_file_location("user_code", code) if os.path.isfile(code) else None
            if not (spec and spec.loader):
                raise UserError(f"There is no Python file '{code}'. Give --code a path that ends in .py.")
            sys.path.insert(0, os.path.dirname(os.path.abspath(code)))  # for its own imports, as `python FILE` does
            spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
        return strategy

    return functools.partial(make, **_take(given, f"{DEVICES} code"))


def _model(given: Given) -> Any:
    return functools.partial(ddpm.load, given.pop("model"), **_take(given, LOADING), strategy=_strategy(given))


def _write_out(function: Callable, given: Given, inputs: list[str]) -> None:
    function(_model(given), *[inputs] * bool(inputs), **given)
    print(given["out"])


def _train(function: Callable, given: Given, _: list[str]) -> None:
    result = function(strategy=_strategy(given), **given)
    print(result if given.get("dry_run") else run_folder(given["config"], given.get("workdir")))


def _prepare(function: Callable, given: Given, _: list[str]) -> None:
    print(function(**given).summary(None))


def _calibrate(function: Callable, given: Given, _: list[str]) -> None:
    report = function(_model(given), **given)
    print(f"Sampling error in grey levels, at {report['steps']} calls, on {report['held_out_noises']} unseen noises:")
    print(f"{report['default_error']:7.2f}  adams, the default sampler\n{report['error']:7.2f}  {given['out']}")


def _interpolate(function: Callable, given: Given, inputs: list[str]) -> None:
    if len(inputs) != 2:
        raise UserError(f"`ddpm interpolate` takes two images, not {len(inputs)}. Quote a path that has spaces.")
    function(_model(given), *inputs, **given)
    print(given["out"])


def _evaluate(function: Callable, given: Given, _: list[str]) -> None:
    for mode, others in IDLE_FLAGS.items():
        if given.get(mode) and (idle := [flag for flag in others if flag in given]):
            raise UserError(f"--{idle[0]} doesn't go with --{mode}. Leave one of them out.")
    as_json, watching = given.pop("json", False), given.pop("watch", False)
    if "model" not in given:
        evaluations = [function(strategy=_strategy(given), **given)]
    elif watching:
        evaluations = ddpm.watch(given.pop("model"), strategy=_strategy(given), **given)  # type: ignore[assignment]
    else:
        evaluations = [function(_model(given), **{"out": True} | given)]
    for results in evaluations:
        print(json.dumps(results) if as_json else deferred.report.table(results) + "\n" * watching, flush=True)


class Command(NamedTuple):
    summary: str
    function: Callable
    flags: str
    run: Callable[[Callable, Given, list[str]], None] = _write_out
    required: tuple[str, ...] = ("ckpt",)
    inputs: str = ""
    """How the usage line names the arguments that follow no flag, if the command takes any."""
    out: str | None = None
    """The default of --out. In Python there is none."""
    help: Mapping[str, str] = {}
    """For the flags that mean something else in this command."""


def _with_model(flags: str) -> str:
    return f"ckpt {LOADING} {flags} out overwrite {DEVICES} code"


COMMANDS = {
    "train": Command(
        "Train a model, or resume its run.",
        ddpm.train,
        f"config workdir data init_from profile dry_run set {DEVICES} code",
        _train,
        ("config",),
    ),
    "sample": Command(
        "Draw images from a model.",
        ddpm.save_samples,
        _with_model(f"num label {SAMPLER} seed frames share_until"),
        out="samples.png",
        help={
            "num": "How many images.",
            "label": "With classes: names or numbers, with commas, taken in turn. Default: all.",
        },
    ),
    "evaluate": Command(
        "Score a model, or a set of images.",
        ddpm.evaluate,
        _with_model(f"samples reference validation metrics features num {SAMPLER} seed exact watch json save_stats"),
        _evaluate,
        required=(),
        help={
            "num": "How many samples to score. Default: evaluate.num, or all of --samples.",
            "out": "The folder for JSON, pictures and TensorBoard. Default: the run's evaluation folder.",
            "overwrite": "Measure again what was measured before, and replace --save_stats.",
        },
    ),
    "prepare": Command(
        "Report on a data set, and write exactly what training will see.",
        ddpm.prepare,
        "data image_size channels split tfds_dir out overwrite",
        _prepare,
        ("data",),
        help={"out": "The .npz file to write. Without it there is only the report."},
    ),
    "calibrate": Command(
        "Fit a few-step sampler to one model.",
        ddpm.calibrate,
        _with_model("steps guidance seed"),
        _calibrate,
        out="plan.json",
        help={"steps": "Network calls an image.", "out": "The plan's .json file, for `sample --sampler`."},
    ),
    "vary": Command(
        "Draw variations of images.",
        ddpm.vary,
        _with_model("strength num sampler steps guidance label seed"),
        inputs="IMAGE...",
        out="varied.png",
        help={"sampler": "As for `sample`, but no calibrated plan. Default: the model's own."},
    ),
    "inpaint": Command(
        "Paint part of an image anew.",
        ddpm.inpaint,
        _with_model("mask num steps visits guidance label seed"),
        required=("ckpt", "mask"),
        inputs="IMAGE...",
        out="inpainted.png",
        help={"steps": "Noise levels to pass through. Default: 40."},
    ),
    "interpolate": Command(
        "Draw the images between two.",
        ddpm.interpolate,
        _with_model("time num steps label seed"),
        _interpolate,
        inputs="FIRST SECOND",
        out="interpolated.png",
        help={
            "num": "How many images, both ends included.",
            "steps": "Calls each way. Default: 60, or 100 with --time.",
        },
    ),
    "export": Command(
        "Write a model in a form to pass on.",
        ddpm.export,
        _with_model(f"format {SAMPLER}"),
        required=("ckpt", "out"),
        help={"out": "The folder to write."},
    ),
}
