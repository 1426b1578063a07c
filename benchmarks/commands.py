"""Every command's time and peak memory at a usual size and at ten times that, from the shell and from Python.

    bin/python benchmarks/commands.py [JOB...]

A command's time includes start-up. The Python call's leaves out the imports and `ddpm.load`, but not tracing.
Each starts with an empty cache. The model is the quickstart's, after 140 steps.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from measuring import HUB_MODEL, describe_machine, write_photos

import ddpm

INPUTS = Path(__file__).resolve().parents[1] / "docs" / "inputs"
CAR, HORSE, MASK = (str(INPUTS / f"{name}.png") for name in ("car", "horse", "mask"))
RUN, FEATURE_METRICS = "runs/quickstart", "fid,kid,precision,recall"
MODELS = {"1M": RUN, "35.7M": HUB_MODEL}
# The command, what grows, its two sizes, and the flags at a size.
JOBS: dict[str, tuple[str, str, tuple[Any, Any], Callable[[Any], dict[str, Any]]]] = {
    "prepare": ("prepare", "photos", (300, 3000), lambda n: {"data": f"photos{n}", "image_size": 64, "out": "a.npz"}),
    "train": ("train", "steps", (140, 1400), lambda n: {"config": "quickstart", "set": f"train.steps={n}"}),
    "sample": ("sample", "images", (64, 640), lambda n: {"ckpt": RUN, "num": n, "out": "a.npz"}),
    "gif": ("sample", "images in a GIF", (16, 160), lambda n: {"ckpt": RUN, "num": n, "out": "a.gif"}),
    "calibrate": ("calibrate", "steps", (3, 30), lambda n: {"ckpt": RUN, "steps": n, "out": "a.json"}),
    "vary": ("vary", "images", (16, 160), lambda n: {"ckpt": RUN, "inputs": [CAR], "num": n}),
    "inpaint": ("inpaint", "images", (6, 60), lambda n: {"ckpt": RUN, "inputs": [CAR], "mask": MASK, "num": n}),
    "interpolate": ("interpolate", "images", (9, 90), lambda n: {"ckpt": RUN, "inputs": [CAR, HORSE], "num": n}),
    "bpd": ("evaluate", "images, bits/dim", (50, 500), lambda n: {"ckpt": RUN, "metrics": "bpd", "num": n}),
    "features": (
        "evaluate",
        "samples and as many real images, DINOv2",
        (64, 640),
        lambda n: {"ckpt": RUN, "metrics": FEATURE_METRICS, "reference": f"real{n}.npy", "num": n},
    ),
    **{
        kind: ("export", f"weights, as `{kind}`", tuple(MODELS), lambda n, k=kind: {"ckpt": MODELS[n], "format": k})
        for kind in ("ddpm", "diffusers", "saved_model")
    },
}


def flags_of(job: str, size: Any, folder: str) -> dict[str, Any]:
    command, _, _, flags = JOBS[job]
    given = flags(size)
    if command == "train":
        return given | {"workdir": folder}
    return given | {"out": os.path.join(folder, given.get("out", "out"))}


def call_from_python(command: str, flags: dict[str, Any]) -> float:
    ddpm.strategy()
    model = [ddpm.load(flags.pop("ckpt"))] if "ckpt" in flags else []
    inputs = flags.pop("inputs", [])
    keywords = {"overrides" if name == "set" else name: value for name, value in flags.items()}
    start = time.perf_counter()
    getattr(ddpm, "save_samples" if command == "sample" else command)(*model, *inputs, **keywords)
    return time.perf_counter() - start


def run(folder: str, *arguments: Any) -> tuple[float, float, str]:
    """A new process's seconds, peak gigabytes and stdout."""
    start, environment = time.perf_counter(), os.environ | {"DDPM_CACHE": f"{folder}/cache", "TQDM_DISABLE": "1"}
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, env=environment) as child:
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"This failed: {arguments}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, printed


def measure(job: str, size: Any) -> tuple[float, float, float]:
    command = JOBS[job][0]
    with tempfile.TemporaryDirectory() as folder:
        flags = flags_of(job, size, folder)
        inputs = flags.pop("inputs", [])
        shell_secs, shell_peak, _ = run(folder, "-m", "ddpm", command, *inputs, *(f"--{k}={flags[k]}" for k in flags))
    with tempfile.TemporaryDirectory() as folder:
        _, peak, printed = run(folder, __file__, "--call", command, json.dumps(flags_of(job, size, folder)))
    return shell_secs, float(printed), max(shell_peak, peak)


def write_inputs() -> None:
    for count in JOBS["prepare"][2]:
        write_photos(Path(f"photos{count}"), count, 1600)
    run(".", "-m", "ddpm", "prepare", "--data=packaged:fashion_mnist_4000", "--out=real.npz")
    for count in JOBS["features"][2]:
        np.save(f"real{count}.npy", np.load("real.npz")["arr_0"][:count])
    run(".", "-m", "ddpm", "train", "--config=quickstart", "--set=train.steps=140")
    # So that no download is timed.
    run(".", "-m", "ddpm", "evaluate", "--ckpt", HUB_MODEL, "--features=dinov2", "--reference=real64.npy", "--num=4")


def main(jobs: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs()
        print(describe_machine("tensorflow"))
        print("| Command | Size | Command, s | Python call, s | Peak memory, GB |\n" + "|---" * 5 + "|")
        for job in jobs:
            command, unit, sizes, _ = JOBS[job]
            pairs = zip(*(measure(job, size) for size in sizes), strict=True)
            figures = " | ".join(f"{a:.{n}f}, {b:.{n}f}" for (a, b), n in zip(pairs, (1, 1, 2), strict=True))
            print(f"| `{command}` | {sizes[0]}, {sizes[1]} {unit} | {figures} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--call"]:
        print(call_from_python(sys.argv[2], json.loads(sys.argv[3])))
    else:
        main(sys.argv[1:] or list(JOBS))
