import subprocess
import sys

import numpy as np
import pytest
from support import HUB_MODEL, assert_close, normal, random_model, tiny_config

import ddpm
from ddpm.cli.main import run

DEEP = {"model.multipliers": [1, 2, 2], "model.attention_levels": [1], "data.image_size": [8, 12]}
EXPRESSIBLE = [
    {},
    {"diffusion.schedule": "cosine", "diffusion.prediction": "v", "model.head_channels": 8, "data.channels": 1},
    {"diffusion.variance": "learned_range", "diffusion.loss": "hybrid", "model.downsample_padding": "symmetric"},
    {"diffusion.schedule": "quad", "diffusion.zero_terminal_snr": True, "diffusion.prediction": "xstart"},
]
WITHOUT_DDPM = """
import sys
sys.modules.update(dict.fromkeys(["ddpm", "pydantic", "safetensors"]))
import numpy as np, tensorflow as tf
model = tf.saved_model.load("model")
served = model.signatures["serving_default"](seed=tf.constant(7, tf.int64), num=tf.constant(300))["output_0"]
np.savez("drawn.npz", served, model.sample(7, 3), model.sample_classes(1, [1, 1]), model.classes.numpy().astype(str))
"""


def test_our_export_is_small_whole_and_names_no_local_path(tiny_run, tiny_data, tmp_path):
    assert run(["export", f"--ckpt={tiny_run}", "--weights=raw", f"--out={tmp_path}/model"]) == 0
    exported = ddpm.load(tmp_path / "model")
    assert (exported.digest(), exported.origin.weights) == (ddpm.load(tiny_run, "raw").digest(), "raw")
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == ["checkpoint.json", "ema.safetensors"]
    assert str(tiny_data.parent) not in (tmp_path / "model" / "checkpoint.json").read_text()


@pytest.mark.parametrize("inside", [".", "checkpoints/step-00000006"])
def test_an_export_never_replaces_a_run(tiny_run, inside):
    with pytest.raises(ddpm.UserError, match="no part of a ddpm export"):
        ddpm.export(ddpm.load(tiny_run), tiny_run / inside, overwrite=True)


@pytest.mark.parametrize("settings", EXPRESSIBLE)
def test_a_diffusers_export_reads_back_as_it_was(settings, tmp_path):
    model = random_model(tiny_config(DEEP | settings))
    ddpm.export(model, tmp_path, "diffusers")
    again, x = ddpm.load(tmp_path), normal(2, *model.config.data.shape)
    for theirs, ours in zip(again(x, np.array([3, 700])), model(x, np.array([3, 700])), strict=True):
        assert_close(theirs, ours.numpy(), 1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.block_size": 2},
        {"model.conditional": True},
        {"model.multipliers": [2]},
        {"data.image_size": 7, "model.multipliers": [1, 1]},
        {"diffusion.prediction": "xprev"},
        {"diffusion.variance": "learned", "diffusion.loss": "kl"},
    ],
)
def test_what_diffusers_cannot_express_is_refused_by_name(settings, tmp_path):
    with pytest.raises(ddpm.UserError, match=next(iter(settings))):
        ddpm.export(random_model(tiny_config(settings)), tmp_path, "diffusers")
    assert not list(tmp_path.iterdir())


def test_a_saved_model_draws_our_samples_with_tensorflow_alone(tmp_path):
    settings = {"model.conditional": True, "model.classes": ["a", "b"], "diffusion.prediction": "v"}
    model = random_model(tiny_config(settings), ddpm.strategy(cpu_replicas=2))
    options = {"sampler": "dpm_sde", "steps": 3, "guidance": 2}
    ddpm.export(model, tmp_path / "model", "saved_model", **options)
    subprocess.run([sys.executable, "-c", WITHOUT_DDPM], cwd=tmp_path, check=True)
    served, few, labelled, classes = np.load(tmp_path / "drawn.npz").values()
    expected = ddpm.sample(model, 300, seed=7, **options).astype(int)
    np.testing.assert_allclose(served, expected, atol=1)
    np.testing.assert_allclose(few, expected[:3], atol=1)
    np.testing.assert_allclose(labelled, ddpm.sample(model, 2, seed=1, labels="b", **options).astype(int), atol=1)
    assert (served.dtype, classes.tolist()) == (np.uint8, ["a", "b"])


@pytest.mark.slow
@pytest.mark.parametrize("source", [HUB_MODEL, "quickstart", {"diffusion.timesteps": 50}, *EXPRESSIBLE], ids=str)
def test_diffusers_loads_the_export_and_computes_the_same(source, tmp_path):
    diffusers, torch = pytest.importorskip("diffusers"), pytest.importorskip("torch")
    if source == HUB_MODEL:
        model = ddpm.load(source)
    else:
        model = random_model(ddpm.load_config(source) if source == "quickstart" else tiny_config(DEEP | source))
    ddpm.export(model, tmp_path, "diffusers")
    pipeline, x = diffusers.DDPMPipeline.from_pretrained(tmp_path), normal(2, *model.config.data.shape)
    with torch.no_grad():
        theirs = pipeline.unet(torch.tensor(x).permute(0, 3, 1, 2), torch.tensor([3, 40])).sample
    assert_close(theirs.permute(0, 2, 3, 1), model.unet(x, [3, 40]).numpy(), 1e-4)
    np.testing.assert_allclose(pipeline.scheduler.alphas_cumprod, model.schedule.alpha_bar, atol=1e-5)
    assert pipeline(num_inference_steps=2, output_type="np").images.shape == (1, *model.config.data.shape)
