"""Both ways of running benchmarks/accelerator.py, on the CPU, so that they work at the first try on a GPU."""

import os
import subprocess
import sys

import pytest
from support import ROOT, tiny_config, write_config

pytestmark = pytest.mark.slow


def benchmark(*arguments, **options):
    line = [sys.executable, ROOT / "benchmarks" / "accelerator.py", *arguments, "--count=2"]
    rows = subprocess.check_output(line, text=True, **options).splitlines()[-2:]
    assert [row.split()[1] for row in rows] == ["training", "sampling"] * bool(rows)
    return rows


@pytest.fixture
def config(tmp_path):
    return write_config(tmp_path / "a.yaml", tiny_config({"model.multipliers": [1, 2], "sample.batch_size": 4}))


def test_it_times_tensorflow(config):
    assert all(float(row.split("|")[4]) > 0 for row in benchmark("time", "--config", config))


def test_jax_computes_what_tensorflow_does_where_there_is_no_tensorflow(config, tmp_path):
    pytest.importorskip("torch")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", tmp_path / "site", "jax"], check=True)
    for absent in ("tensorflow", "keras", "diffusers", "ddpm", "PIL"):
        (tmp_path / "site" / f"{absent}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    benchmark("write", tmp_path / "out", "--config", config)
    # Compiling for a CPU takes PyTorch minutes, and says nothing about a GPU. It still traces both passes.
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "TORCH_COMPILE_BACKEND": "aot_eager"}
    assert all("checked" in row for row in benchmark("replay", tmp_path / "out", env=environment))
