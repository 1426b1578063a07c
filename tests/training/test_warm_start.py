import numpy as np
import pytest
from support import assert_close, final_state, normal, random_model, tiny_config

import ddpm
from ddpm.formats.stored import Stored
from ddpm.training.warm_start import inherit, warm_start

# The first step of a warm-up has a rate of zero, so it leaves the weights as they were loaded.
ONE_IDLE_STEP = {"train.steps": 1, "train.warmup_steps": 9, "train.batch_size": 2, "train.sample_every": 0}


def test_the_finetune_preset_takes_over_the_model(tiny_run, tiny_data, tmp_path):
    model = ddpm.train("finetune", tmp_path, data=tiny_data, init_from=tiny_run, overrides=ONE_IDLE_STEP)
    assert (model.config.model, model.config.data.shape) == (tiny_config().model, (8, 8, 3))
    for group in ("raw", "ema"):
        np.testing.assert_equal(final_state(tmp_path)[group], final_state(tiny_run)["ema"])
    options = {"data": tiny_data, "overrides": ONE_IDLE_STEP}
    assert ddpm.train("finetune", tmp_path, init_from=tiny_run, **options).digest() == model.digest()
    with pytest.raises(ddpm.UserError, match="it started from"):
        ddpm.train("finetune", tmp_path, init_from=tmp_path / "another", **options)


def test_betas_are_inherited_only_with_their_schedule():
    source = tiny_config({"diffusion.beta_range": [1e-4, 0.02]})
    changes = [{}, {"diffusion.timesteps": 100}, {"diffusion.schedule": "cosine"}]
    ranges = [inherit(ddpm.load_config("finetune", change), source).diffusion.beta_range for change in changes]
    assert ranges == [(1e-4, 0.02), None, None]


def test_layers_that_do_not_fit_start_fresh_and_are_listed(tiny_run, tiny_data, tmp_path, capsys):
    config = tiny_config(ONE_IDLE_STEP | {"data.channels": 1, "train.steps": 3, "train.summary_every": 1})
    ddpm.train(config, tmp_path, data=tiny_data, init_from=tiny_run, profile=True)
    said = capsys.readouterr().err
    assert "starting fresh: conv_in, conv_out, the optimizer" in said and "data.channels (3 there)" in said
    assert list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))


def test_a_model_with_nothing_in_common_is_refused(tiny_run, tiny_data, tmp_path):
    with pytest.raises(ddpm.UserError, match="No layer"):
        ddpm.train(tiny_config({"model.width": 12}), tmp_path, data=tiny_data, init_from=tiny_run)


def test_fine_tuning_needs_a_model_to_start_but_not_to_resume(tiny_run, tiny_data, tmp_path, monkeypatch):
    def train(steps, **options):
        return ddpm.train("finetune", tmp_path, data=tiny_data, overrides={"train.steps": steps}, **options).origin.step

    with pytest.raises(ddpm.UserError, match="`init_from`"):
        train(1)
    monkeypatch.chdir(tiny_run.parent)
    assert [train(1, init_from=tiny_run.name), train(1, init_from=tiny_run), train(1)] == [1, 1, 1]


def test_an_exports_folder_is_no_workdir(tiny_run, tiny_data, tmp_path):
    ddpm.export(ddpm.load(tiny_run), tmp_path)
    with pytest.raises(ddpm.UserError, match="holds a model, not a run"):
        ddpm.train("finetune", tmp_path, data=tiny_data, init_from=tmp_path)


@pytest.mark.parametrize("label_dropout", [0.1, 0])
def test_a_model_that_gives_up_its_classes_starts_as_it_was_with_no_label(label_dropout):
    source = random_model(
        tiny_config({"model.conditional": True, "model.classes": ["a"], "train.label_dropout": label_dropout})
    )
    weights = {name: weight.numpy() for name, weight in source.unet.named_weights().items()}
    model, x = random_model(tiny_config()), normal(2, 8, 8, 3)
    warm_start(model, Stored(source.config, weights, source.origin))
    labels = None if label_dropout else [0, 0]  # one that never saw an unlabelled image starts as its average class
    assert_close(model.unet(x, [3, 700]), source.unet(x, [3, 700], labels=labels).numpy(), 1e-5)
