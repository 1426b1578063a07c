import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from support import HUB_MODEL, assert_close, normal, run_command, shared

import ddpm
from ddpm.diffusion.schedule import Schedule
from ddpm.formats import torch_files
from ddpm.formats.diffusers_config import SCHEDULER_CLASSES, to_config
from ddpm.networks.inference import Precomputed


@pytest.mark.parametrize(
    ("unet", "scheduler", "setting"),
    [
        ({"_class_name": "UNet2DConditionModel"}, {}, "_class_name"),
        ({"act_fn": "gelu"}, {}, "act_fn"),
        ({"time_embedding_type": "fourier"}, {}, "time_embedding_type"),
        ({"down_block_types": ["SkipDownBlock2D"]}, {}, "down_block_types"),
        ({"up_block_types": ["UpBlock2D"] * 4}, {}, "up_block_types"),
        ({"out_channels": 6}, {}, "out_channels"),
        ({}, {"beta_schedule": "sigmoid"}, "beta_schedule"),
        ({}, {"trained_betas": [0.1] * 1000}, "trained_betas"),
        ({}, {"variance_type": "learned"}, "variance_type"),
        ({}, {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 1.0}, "scheduler"),
        ({}, {"_class_name": "EDMEulerScheduler"}, "scheduler"),
        ({}, {"_class_name": "UniPCMultistepScheduler", "use_flow_sigmas": True}, "use_flow_sigmas"),
        ({}, {"snr_shift_scale": 3.0}, "snr_shift_scale"),
        ({"rotary_embedding": True}, {}, "rotary_embedding"),
    ],
)
def test_what_we_cannot_represent_is_refused_by_name(tmp_path, unet, scheduler, setting):
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "UNet2DModel", "sample_size": 32} | unet))
    (tmp_path / "scheduler_config.json").write_text(json.dumps(scheduler))
    with pytest.raises(ddpm.UserError, match=f"its {setting} is"):
        ddpm.load(tmp_path)


def test_a_training_checkpoint_gives_the_weights_that_were_asked_for(tiny_run, tmp_path):
    models = {weights: ddpm.load(tiny_run, weights) for weights in ("ema", "raw")}
    for weights, model in models.items():
        ddpm.export(model, tmp_path / weights, "diffusers")
    checkpoint = tmp_path / "raw" / "checkpoint-500"
    shutil.copytree(tmp_path / "raw" / "unet", checkpoint / "unet")
    config = shutil.copytree(tmp_path / "ema" / "unet", checkpoint / "unet_ema") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"decay": 0.9999, "optimization_step": 500}))
    for weights, model in models.items():
        loaded = ddpm.load(checkpoint, weights)
        assert loaded.origin.weights == weights
        np.testing.assert_equal(loaded.get_weights(), model.get_weights())


def test_another_size_than_the_models_own_is_remarked_on(tiny_run, tmp_path, capsys):
    ddpm.export(ddpm.load(tiny_run), tmp_path, "diffusers")
    for source in (tiny_run, tmp_path):
        assert ddpm.load(source, image_size=8) and not capsys.readouterr().err
        assert ddpm.load(source, image_size=32).config.data.shape == (32, 32, 3)
        assert "trained on 8x8 images. At 32x32" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in SCHEDULER_CLASSES if name != "DPMSolverSDEScheduler"]
)  # needs torchsde
def test_each_accepted_scheduler_has_the_noise_levels_that_we_read(name):
    theirs = getattr(pytest.importorskip("diffusers"), name)()
    for settings in (json.loads(theirs.to_json_string()), {"_class_name": name}):
        config = to_config("a pipeline", {"sample_size": 32}, settings)
        np.testing.assert_allclose(Schedule(config.diffusion).alpha_bar, theirs.alphas_cumprod, atol=1e-5)


def test_a_pickle_that_holds_more_than_weights_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.bin", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps(print))
    with pytest.raises(ddpm.UserError, match="not only weights"):
        torch_files.read(str(tmp_path / "a.bin"))


@pytest.mark.slow
def test_the_hub_model_gives_diffusers_output():
    expected, model = np.load(shared("reference/cifar10_hub.npz")), ddpm.load(HUB_MODEL)
    for copies in (1, 4):  # the larger batch takes the Winograd path
        output = model.unet(np.tile(expected["x"], (copies, 1, 1, 1)), np.tile(expected["t"], copies))
        np.testing.assert_allclose(output[:4], expected["out"], atol=1e-4)
    as_in_sampling = Precomputed(model.unet).network
    output = as_in_sampling(np.tile(expected["x"], (4, 1, 1, 1)), np.tile(expected["t"], 4))
    np.testing.assert_allclose(output[:4], expected["out"], atol=1e-4)


@pytest.mark.slow
def test_sampling_the_hub_model_is_quiet_and_needs_no_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    result = run_command("sample", "--ckpt", HUB_MODEL, "--num", 1, "--steps", 5, "--out", "a.npz", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "a.npz\n"), result.stderr
    assert np.load(tmp_path / "a.npz")["arr_0"].std() > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "file"),
    [({}, "safetensors"), ({"attention_head_dim": None, "downsample_padding": 0, "flip_sin_to_cos": False}, "bin")],
)
def test_a_pipeline_saved_by_diffusers(tmp_path, settings, file):
    diffusers, torch = pytest.importorskip("diffusers"), pytest.importorskip("torch")
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel((16, 24), block_out_channels=(32, 48, 64, 64), norm_num_groups=8, **settings).eval()
    scheduler = diffusers.DDIMScheduler(
        beta_schedule="scaled_linear", prediction_type="v_prediction", timestep_spacing="trailing"
    )
    diffusers.DDIMPipeline(unet, scheduler).save_pretrained(tmp_path, safe_serialization=True)
    if file == "bin":
        (tmp_path / "unet" / "diffusion_pytorch_model.safetensors").unlink()
        torch.save(unet.state_dict(), tmp_path / "unet" / "diffusion_pytorch_model.bin")

    model, noise = ddpm.load(tmp_path), normal(2, 16, 24, 3)
    x = torch.tensor(noise).permute(0, 3, 1, 2)
    with torch.no_grad():
        assert_close(
            model.unet(noise, [3, 800]), unet(x, torch.tensor([3, 800])).sample.permute(0, 2, 3, 1).numpy(), 1e-4
        )
        scheduler.set_timesteps(5)
        for t in scheduler.timesteps:
            x = scheduler.step(unet(x, t).sample, t, x, use_clipped_model_output=True).prev_sample
    theirs = (x.permute(0, 2, 3, 1).numpy() + 1) * 127.5
    np.testing.assert_allclose(ddpm.sample(model, 2, "ddim", 5, noise=noise), theirs, atol=0.6)
