"""The manual's commands, in the order a reader meets them. Only their sizes and the things we lack are changed."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import ROOT, random_images

from ddpm.cli.main import COMMANDS, run

PAGES = [
    ROOT / "README.md",
    *(ROOT / f"docs/{name}.md" for name in ["training", "data", "sampling", "editing", "export", "tpu", "evaluation"]),
]
SMALLER = {
    "train": "--set train.steps=2 --set train.batch_size=2 --set train.sample_count=1 --set evaluate.num=4",
    "sample": "--num 2 --steps 3",
    "evaluate": "--num 4 --steps 2",
    "calibrate": "--steps 3",
    "vary": "--steps 2 --num 2",
    "inpaint": "--steps 2 --visits 1 --num 2",
    "interpolate": "--steps 2 --num 3",
}


def documented(page):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    shell = "".join(text for language, text in blocks if not language)
    return re.findall(r"^(?:bin/ddpm |bin/(?!test|python|lint)|ddpm )(.*)", shell, re.MULTILINE)


def runnable(line, inception):
    """Two CPU replicas for a TPU, a local folder for a bucket, a file for downloads and a small graph for Inception."""
    line = line.replace("--tpu my-tpu", "--cpu_replicas 2").replace("gs://bucket", "runs")
    name, *arguments = shlex.split(line, comments=True)
    arguments += [] if "--samples" in line else shlex.split(SMALLER.get(name, ""))
    if name == "train" and re.search("--config (cifar10|configs/fashion_mnist)", line):
        arguments += ["--data", "labelled.npz", "--set", "evaluate.steps=2", "--set", f"evaluate.features={inception}"]
    if name == "train" and "--init_from" not in line:
        arguments += ["--set", "model.width=8", "--set", "model.blocks=1"]
    if name == "train" and "quickstart" in line:  # its own 4,000 images would take DINOv2 minutes
        arguments += ["--data", "labelled.npz"]
    if "--frames" in line:
        arguments += ["--frames", "2"]
    if "--share_until" in line:  # the sampler must have a time below it
        arguments += ["--steps", "6"]
    if "samples.npz" in line:
        arguments += ["--num", "4"]
    return [name, *arguments]


def test_no_page_and_no_command_is_left_out():
    assert {page for page in ROOT.glob("docs/*.md") if documented(page)} <= set(PAGES)
    assert {line.split()[0] for page in PAGES for line in documented(page)} == set(COMMANDS)


@pytest.mark.slow
def test_the_manuals_commands_run(small_inception, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name, value in {"TEACHER_CALLS": 6, "SEARCH_CALLS": 4, "MOST_NOISES": 8}.items():
        monkeypatch.setattr(f"ddpm.sampling.calibration.{name}", value)
    monkeypatch.setattr("ddpm.training.forecast.TIMED_SECS", 0)
    for name in ("configs", "docs"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "photos").mkdir()
    for index, image in enumerate(random_images(6, (50, 70, 3))):
        Image.fromarray(image).save(tmp_path / "photos" / f"{index}.jpg")
    (tmp_path / "scans").mkdir()
    np.save("scans/0.npy", random_images(1, (40, 40))[0] * 8.0 - 1000)
    sets = {f"x_{split}": random_images(10, seed=len(split)) for split in ("train", "test")}
    np.savez("labelled.npz", **sets, y_train=np.arange(10), y_test=np.arange(10))

    for line in (line for page in PAGES for line in documented(page)):
        out = re.search(r"--out (\S+)", line)
        if out:  # several examples write a grid.png
            (tmp_path / out[1]).unlink(missing_ok=True)
        assert run(runnable(line, small_inception)) == 0, (line, capsys.readouterr().err[-500:])
        assert not out or (tmp_path / out[1]).exists(), line
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    subprocess.run([sys.executable, "-c", f"{example}assert images.shape == (16, 28, 28, 1)"], check=True)
