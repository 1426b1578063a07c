import subprocess
import sys

import numpy as np
import pytest
from support import run_command, tiny_config, write_config

import ddpm
from ddpm.cli.main import COMMANDS, run


def test_train_prints_no_library_noise_and_sample_matches_the_api(tiny_data, tmp_path):
    config = write_config(tmp_path / "tiny.yaml", tiny_config())
    result = run_command("train", "--config", config, "--data", tiny_data, "--set", "train.steps=2", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "runs/tiny\n"), result.stderr
    assert {line.split(":")[0] for line in result.stderr.splitlines() if line} == {"Data", "Model", "Training"}

    workdir, out = tmp_path / "runs" / "tiny", tmp_path / "a.npz"
    assert (
        run(["sample", f"--ckpt={workdir}", "--num=3", "--steps=2", "--seed=7", "--weights=raw", f"--out={out}"]) == 0
    )
    np.testing.assert_array_equal(np.load(out)["arr_0"], ddpm.sample(ddpm.load(workdir, "raw"), 3, steps=2, seed=7))


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["train", "--config=cifar10", "--set=sed=1"]])
def test_help_and_config_mistakes_come_before_tensorflow(arguments):
    script = f"import sys; from ddpm.cli.main import run; run({arguments}); sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.mark.parametrize("name", COMMANDS)
def test_help_names_the_required_flags(name, capsys):
    assert run([name, "--help"]) == 0
    text = capsys.readouterr().out
    assert text.startswith(f"Usage: ddpm {name}") and all(f"--{flag} " in text for flag in COMMANDS[name].required)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "needs --config"),
        ("train --confg a", "Did you mean '--config'"),
        ("train --config quickstart --steps 4", "--set train.steps="),
        ("evaluate --samples . --out results.json", "--json"),
        ("train --config nowhere.yaml", "preset's name"),
        ("train --config images", "Give --data"),
        ("train --config quickstart --set a=1 b=2", "repeat --set"),
        ("train --config quickstart --workdir mine.png/run", "Can't write"),
        ("train --config quickstart --set train.lr=1", " learning_rate,"),
        ("sample runs/a", "as --ckpt"),
        ("sample --ckpt run --num many", "--num"),
        ("sample --ckpt run --num 0", "from 1 to"),
        ("sample --ckpt run --out mine.png", "--overwrite"),
        ("sample --ckpt run --out .", "--overwrite"),
        ("sample --ckpt run", "no file or folder"),
        ("calibrate --ckpt run --out plan.txt", ".json"),
        ("calibrate --ckpt run --steps 1000", "from 1 to 30"),
        ("evaluate", "either --ckpt or --samples"),
        ("evaluate --ckpt run --metrics fid,kdi", "Did you mean 'kid'"),
        ("evaluate --samples . --watch", "doesn't go with --watch"),
        ("evaluate --samples . --weights raw", "doesn't go with --samples"),
        ("evaluate --samples . --steps 4", "drawing from a model"),
        ("evaluate --ckpt run --sampler dim", "--sampler can't be 'dim'"),
        ("vary --ckpt run", "IMAGE..."),
        ("vary --ckpt run --image mine.png", "follow no flag"),
        ("vary --ckpt run mine.png --out mine.png", "--overwrite"),
        ("inpaint --ckpt run mine.png", "needs --mask"),
        ("interpolate --ckpt run mine.png", "two images"),
        ("export --ckpt run --out new --format difusers", "Did you mean 'diffusers'"),
        ("export --ckpt run --out new --steps 5", "no sampler built in"),
        ("export --ckpt run --out . --overwrite", "no part of a ddpm export"),
        ("prepare --data . --image_size big", "HEIGHTxWIDTH"),
        ("prepare --data . --out a.png", ".npz"),
    ],
)
def test_mistakes_get_one_line_and_status_2(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.png").write_text("mine")
    assert run(line.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
