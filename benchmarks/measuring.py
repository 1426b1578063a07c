"""What the benchmarks share."""

import io
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

HUB_MODEL = "google/ddpm-cifar10-32"


def seconds(work: Callable[[], Any], repeats: int) -> list[float]:
    """The time of each call, after one that warms up."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times


def in_new_process(script: str, *arguments: Any) -> Any:
    """The JSON on a script's last line. Apart, TensorFlow's and PyTorch's thread pools can't slow each other."""
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", "TQDM_DISABLE": "1", **os.environ}
    command = [sys.executable, script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def describe_machine(*packages: str) -> str:
    return f"{os.cpu_count()} {platform.machine()} cores; " + ", ".join(f"{name} {version(name)}" for name in packages)


def write_photos(folder: Path, count: int, side: int) -> None:
    from PIL import Image  # `accelerator.py replay` runs without it

    blotches = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8))
    encoded = io.BytesIO()
    blotches.resize((side, side), Image.Resampling.BICUBIC).save(encoded, "JPEG", quality=90)
    folder.mkdir()
    for index in range(count):
        (folder / f"{index}.jpg").write_bytes(encoded.getvalue())


def unseen_noise(model: Any, count: int) -> np.ndarray:
    """From a seed that no sampler was tuned or fitted on."""
    return np.random.default_rng(2027).standard_normal((count, *model.config.data.shape), np.float32)


def converged(model: Any, noise: np.ndarray) -> np.ndarray:
    """Where the ODE leads from the last timestep, in grey levels. By UniPC, so that `adams` is not its own judge."""
    from ddpm.sampling.executor import Job, solve
    from ddpm.sampling.grids import make_grid
    from ddpm.sampling.solvers import unipc

    plan = unipc(model.schedule, make_grid("logsnr", model.schedule, 100, from_the_top=True), 3)
    return (np.clip(solve(model, Job(plan, len(noise), start=noise)), -1, 1) + 1) * 127.5


def grey_error(pixels: np.ndarray, target: np.ndarray) -> float:
    """It includes the rounding of `pixels` to uint8, which alone is 0.29."""
    return float(np.sqrt(np.square(pixels - target).mean(axis=(1, 2, 3))).mean())
