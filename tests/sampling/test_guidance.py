"""Classes and guidance, on a model whose guided samples are known: their mean is the class's times the guidance."""

import numpy as np
import pytest
from PIL import Image
from support import class_model, gaussian_model, normal, random_model, tiny_config

import ddpm
from ddpm.cli.main import run
from ddpm.config.schema import SAMPLER_NAMES


def means(images):
    return images.mean(axis=(1, 2, 3)) / 127.5 - 1


@pytest.fixture(scope="module")
def model():
    return class_model()


@pytest.mark.parametrize("sampler", SAMPLER_NAMES)
@pytest.mark.parametrize("guidance", [0, 1, 3])
def test_every_sampler_is_guided(model, sampler, guidance):
    images = ddpm.sample(model, 4, sampler, 15, labels="light,dark", guidance=guidance)
    np.testing.assert_allclose(means(images), guidance * np.array([0.2, -0.2] * 2), atol=0.04)


def test_classes_are_drawn_in_turn_on_any_replicas_and_written_with_the_samples(model, tmp_path):
    ddpm.save_samples(class_model(strategy=ddpm.strategy(cpu_replicas=2)), tmp_path / "a.npz", 5, steps=5, guidance=2)
    written = np.load(tmp_path / "a.npz")
    assert written["arr_1"].tolist() == [0, 1, 0, 1, 0]
    np.testing.assert_allclose(
        written["arr_0"], ddpm.sample(model, labels=written["arr_1"], steps=5, guidance=2), atol=1
    )


def test_a_calibrated_plan_keeps_its_guidance(model, tmp_path):
    ddpm.calibrate(model, tmp_path / "plan.json", 2, guidance=2)
    np.testing.assert_allclose(means(ddpm.sample(model, 2, tmp_path / "plan.json")), [-0.4, 0.4], atol=0.04)
    with pytest.raises(ddpm.UserError, match="fitted at guidance 2"):
        ddpm.sample(model, 2, tmp_path / "plan.json", guidance=1)


def test_the_evaluator_draws_the_references_mix_of_classes_and_uses_its_labels(model, small_inception, tmp_path):
    names = np.array(["Light"] * 48 + ["dark"] * 16)
    pixels = np.where(names == "dark", -0.2, 0.2)[:, None, None, None] + 0.1 * normal(64, 8, 8, 3)
    images = np.rint((pixels + 1) * 127.5).astype(np.uint8)
    np.savez(tmp_path / "labelled.npz", images, names)
    np.savez(tmp_path / "bare.npz", images)
    labelled, bare, guided = (
        ddpm.evaluate(model, "fid,loss", tmp_path / name, features=small_inception, num=64, guidance=guidance)
        for name, guidance in [("labelled.npz", None), ("bare.npz", None), ("labelled.npz", 2)]
    )
    assert labelled["fid"] < 0.1 * min(bare["fid"], guided["fid"])
    assert labelled["loss"] < 0.5 * bare["loss"] and "given their labels" in labelled["likelihood_images"]
    assert (labelled["guidance"], guided["guidance"]) == (1, 2)


def test_what_a_model_cannot_do_is_named():
    for model, options, message in [
        (gaussian_model(), {"labels": 1}, "no classes"),
        (gaussian_model(), {"guidance": 2}, "needs a model with classes"),
        (class_model({"train.label_dropout": 0}), {"guidance": 2}, "label_dropout"),
        (class_model(), {"guidance": float("nan")}, "guidance can't be nan"),
        (class_model(), {"share_until": 500}, "one as `labels`"),
    ]:
        with pytest.raises(ddpm.UserError, match=message):
            ddpm.sample(model, 2, **options)


def test_training_on_class_folders_and_sampling_by_name(tmp_path, capsys):
    for name, grey in [("night", 40), ("day", 215)]:
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), (grey,) * 3).save(tmp_path / "data" / name / "a.png")
    config = tiny_config({"model.conditional": True, "diffusion.prediction": "v", "train.steps": 250})
    ddpm.train(config, tmp_path / "run", data=tmp_path / "data")
    sample = ["sample", f"--ckpt={tmp_path}/run", f"--out={tmp_path}/a.npz", "--overwrite", "--num=8"]
    assert run([*sample, "--label=night,0", "--guidance=1.5"]) == 0
    assert (means(np.load(tmp_path / "a.npz")["arr_0"]) * ([-1, 1] * 4) > 0.3).all()
    assert run([*sample, "--label=dusk"]) == 2
    assert "Choose from: 0 day, 1 night" in capsys.readouterr().err


def test_a_run_refuses_other_labels_and_none(tiny_data, tmp_path):
    config, data = tiny_config({"model.conditional": True, "train.steps": 1}), tmp_path / "a.npz"
    with pytest.raises(ddpm.UserError, match="Not every image has a class"):
        ddpm.train(config, tmp_path / "run", data=tiny_data)
    np.savez(data, np.load(tiny_data), np.arange(21) % 2)
    ddpm.train(config, tmp_path / "run", data=data)
    np.savez(data, np.load(tiny_data), 1 - np.arange(21) % 2)
    with pytest.raises(ddpm.UserError, match=r"labels in .* have changed"):
        ddpm.train(config, tmp_path / "run", data=data)


def test_a_model_that_is_given_classes_starts_as_it_was(tiny_data, tmp_path):
    source, x = random_model(tiny_config()), normal(2, 8, 8, 3)
    ddpm.export(source, tmp_path / "source")
    np.savez(tmp_path / "a.npz", np.load(tiny_data), np.arange(21) % 2)
    unmoved = {"model.conditional": True, "train.steps": 1, "train.learning_rate": 1e-12}
    model = ddpm.train(tiny_config(unmoved), tmp_path / "run", data=tmp_path / "a.npz", init_from=tmp_path / "source")
    np.testing.assert_allclose(model.unet(x, [3, 700], labels=[0, 1]), source.unet(x, [3, 700]), atol=1e-5)


def test_fine_tuning_keeps_each_classs_vector_by_name_and_leaves_out_empty_classes(tiny_data, tmp_path):
    source = random_model(tiny_config({"model.conditional": True, "model.classes": ["7", "9"]}))
    ddpm.export(source, tmp_path / "source")
    np.savez(tmp_path / "a.npz", np.load(tiny_data), np.resize([3, 7], 21))
    unmoved = tiny_config({"train.steps": 1, "train.learning_rate": 1e-12})
    model = ddpm.train(unmoved, tmp_path / "run", data=tmp_path / "a.npz", init_from=tmp_path / "source")
    before, after = (each.unet.named_weights()["labels.embedding"].numpy() for each in (source, model))
    assert model.config.model.classes == ("3", "7")
    np.testing.assert_allclose(after, before[[0, 0, 1]], atol=1e-6)


def test_another_sets_numbers_are_not_taken_for_the_models_classes(model, tiny_data, tmp_path):
    np.savez(tmp_path / "a.npz", np.load(tiny_data), np.arange(21) % 2)
    assert "labels" not in ddpm.evaluate(model, "loss", tmp_path / "a.npz")["likelihood_images"]
    with pytest.raises(ddpm.UserError, match="label_dropout 0"):
        ddpm.evaluate(class_model({"train.label_dropout": 0}), "loss", tiny_data)
