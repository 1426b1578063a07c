import glob
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from support import before_each_batch, gaussian_model, interrupt_batch, random_images, random_model, tiny_config

import ddpm
from ddpm.cli.main import run
from ddpm.evaluation import embedding, watching
from ddpm.formats import checkpoints
from ddpm.sampling import executor

EVERYTHING = "fid,is,kid,precision,recall,bpd,loss,nearest"


@pytest.fixture
def held_out(tmp_path):
    np.save(tmp_path / "held_out.npy", random_images(9, seed=5))
    return tmp_path / "held_out.npy"


def numbers(results):
    return {name: value for name, value in results.items() if isinstance(value, float)}


def test_one_and_four_replicas_agree(tiny_data, held_out, small_inception, tmp_path, monkeypatch):
    results = []
    for replicas in (1, 4):
        monkeypatch.setenv("DDPM_CACHE", str(tmp_path / f"cache{replicas}"))
        model = random_model(tiny_config({"diffusion.prediction": "v"}), ddpm.strategy(cpu_replicas=replicas))
        options = {"features": small_inception, "num": 37, "steps": 2, "out": tmp_path / "out"}
        results.append(numbers(ddpm.evaluate(model, EVERYTHING, tiny_data, validation=held_out, **options)))
    assert {"fid", "fid_validation", "is", "is_real", "kid", "precision", "recall", "bpd", "loss"} <= results[0].keys()
    assert results[1] == pytest.approx(results[0], rel=1e-3, abs=1e-6)


def test_a_model_scores_as_exactly_its_samples_do(tiny_data, small_inception, tmp_path):
    model, options = gaussian_model(), {"metrics": "fid,is,kid", "reference": tiny_data, "features": small_inception}
    ddpm.save_samples(model, tmp_path / "samples", 11, steps=3)
    direct = ddpm.evaluate(model, num=11, steps=3, **options)
    assert numbers(ddpm.evaluate(samples=tmp_path / "samples", num=11, **options)) == pytest.approx(
        numbers(direct), rel=1e-3
    )
    assert (direct["features"], direct["sampler"], direct["steps"], direct["num"]) == ("inception", "adams", 3, 11)
    assert "biased" in direct["notes"][0]


def test_a_part_of_a_sorted_set_is_chosen_from_all_of_it(tmp_path):
    np.save(tmp_path / "sorted.npy", np.repeat(np.uint8([0, 255]), 200)[:, None, None] * np.ones((8, 8), np.uint8))
    part = ddpm.prepare(tmp_path / "sorted.npy").subset(100)
    assert np.concatenate(list(part.chunks())).mean() == pytest.approx(127.5, abs=30)


def test_reference_statistics_are_cached_and_exchanged(tiny_data, held_out, small_inception, tmp_path, monkeypatch):
    options = {"samples": held_out, "metrics": "fid", "features": small_inception}
    expected = ddpm.evaluate(reference=tiny_data, save_stats=tmp_path / "stats.npz", **options)["fid"]
    embedded, map_images = [], embedding.map_images
    monkeypatch.setattr(embedding, "map_images", lambda *a: embedded.append(a[3].count) or map_images(*a))
    assert ddpm.evaluate(reference=tiny_data, **options)["fid"] == expected
    assert embedded == [9]

    stored = np.load(tmp_path / "stats.npz")
    np.savez(tmp_path / "foreign.npz", mu=stored["mu"], sigma=stored["sigma"])
    assert ddpm.evaluate(reference=tmp_path / "foreign.npz", **options)["fid"] == expected
    np.savez(tmp_path / "other.npz", mu=np.zeros(5), sigma=np.eye(5))
    with pytest.raises(ddpm.UserError, match="5-wide features"):
        ddpm.evaluate(reference=tmp_path / "other.npz", **options)
    with pytest.raises(ddpm.UserError, match="holds only statistics"):
        ddpm.evaluate(reference=tmp_path / "foreign.npz", **options | {"metrics": "kid"})


def test_an_interrupted_evaluation_continues(tiny_data, small_inception, tmp_path, monkeypatch):
    monkeypatch.setenv("DDPM_CACHE", str(tmp_path))
    model, options = gaussian_model(), {"features": small_inception, "num": 600, "steps": 1}
    expected, batches = ddpm.evaluate(model, "fid", tiny_data, **options), interrupt_batch(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        ddpm.evaluate(model, "fid", tiny_data, **options)
    ddpm.save_samples(model, tmp_path / "glance.png", 4, steps=1)  # another job must leave this one alone
    (partial,) = (path for path in (tmp_path / "samples").iterdir() if not path.suffix)
    partial.write_bytes(partial.read_bytes() + b"half a row")
    assert ddpm.evaluate(model, "fid", tiny_data, **options) == expected
    assert batches == [200, 200, 200, 4, 200] and not partial.exists()


def test_the_memorisation_check_finds_a_mirrored_copy(tiny_data, tmp_path):
    samples = random_images(5, seed=3)
    samples[2] = np.load(tiny_data)[17, :, ::-1]
    np.save(tmp_path / "samples.npy", samples)
    results = ddpm.evaluate(samples=tmp_path / "samples.npy", metrics="nearest", reference=tiny_data, out=tmp_path)
    picture = np.asarray(Image.open(*tmp_path.glob("*/*-memorisation.png")))
    assert results["nearest_min"] == 0 < results["nearest"]
    np.testing.assert_array_equal([picture[:8, :8], picture[:8, 10:18]], [samples[2], np.load(tiny_data)[17]])


def test_the_command_writes_into_the_run(tiny_run, small_inception, tmp_path, capsys):
    workdir = shutil.copytree(tiny_run, tmp_path / "run")
    line = f"evaluate --ckpt {workdir} --features {small_inception} --num 8 --steps 2 --metrics fid,bpd".split()
    assert run([*line, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    (folder,) = (workdir / "evaluation").iterdir()
    assert json.loads((folder / "step-00000006.json").read_text()) == results
    assert {path.name.split("-")[-1] for path in folder.glob("*.png")} == {"samples.png", "rate_distortion.png"}
    assert list(folder.glob("events.*"))
    assert run([*line, "--weights", "raw"]) == 0
    table = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert table["weights"] == "raw" and table["fid"] != f"{results['fid']:.5g}"


def test_watching_follows_a_run_and_survives_pruning(tiny_run, tmp_path, monkeypatch, capsys):
    workdir = tmp_path / "run"
    arrivals = [["step-00000004", "step-00000005"], ["step-00000006"]]

    def train_on(_):
        for name in arrivals.pop(0):
            shutil.copytree(tiny_run / "checkpoints" / name, workdir / "checkpoints" / name)

    def pruned_under_us(path):
        checkpoint = open_checkpoint(path)
        if checkpoint.step == 5:
            checkpoints.delete(path)
        return checkpoint

    open_checkpoint = checkpoints.open_checkpoint
    monkeypatch.setattr(watching, "sleep", train_on)
    monkeypatch.setattr(checkpoints, "open_checkpoint", pruned_under_us)
    results = list(ddpm.watch(workdir, "loss"))
    assert [result["step"] for result in results] == [4, 6] and "was pruned" in capsys.readouterr().err
    assert results[1]["loss"] == ddpm.evaluate(ddpm.load(tiny_run), "loss")["loss"] != results[0]["loss"]


def test_training_evaluates_and_keeps_the_best(tiny_data, held_out, small_inception, tmp_path):
    settings = {"every": 2, "features": str(small_inception), "num": 8, "steps": 2, "metrics": "fid"}
    config = tiny_config({"evaluate": settings, "data.validation": str(held_out)})
    ddpm.train(config, tmp_path, data=tiny_data)
    results = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("evaluation/*/*.json"))]
    assert [result["step"] for result in results] == [2, 4, 6] and "loss" in results[0]
    assert len(checkpoints.finished(str(tmp_path / "best"))) == 1
    assert ddpm.load(tmp_path / "best").origin.step == min(results, key=lambda result: result["fid"])["step"]


def test_the_best_survives_a_move_and_stale_results_are_not_reused(tiny_data, tmp_path):
    settings = {"evaluate": {"every": 2, "metrics": "loss"}, "data.validation_split": "test", "train.steps": 2}
    ddpm.train(tiny_config(settings), tmp_path / "a", data=tiny_data)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    ddpm.train(tiny_config(settings | {"train.steps": 4, "train.learning_rate": 3}), moved, data=tiny_data)
    assert ddpm.load(moved / "best").origin.step == 2
    shutil.rmtree(moved / "checkpoints" / "step-00000004")
    ddpm.train(tiny_config(settings | {"train.steps": 4}), moved, data=tiny_data)
    assert ddpm.load(moved / "best").origin.step == 4
    with pytest.raises(ddpm.UserError, match="only weights"):
        ddpm.train(tiny_config(), moved / "best", data=tiny_data)


def test_training_goes_on_without_its_feature_network(tiny_data, tmp_path, capsys):
    ddpm.train(tiny_config({"evaluate": {"every": 6, "metrics": "fid,loss"}}), tmp_path, data=tiny_data)
    said = capsys.readouterr().err
    assert said.index("will not measure fid") < said.index("Training") < said.index("Step 6: loss")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "fid"}, "Give `reference`"),
        ({"metrics": "is", "features": "dinov2"}, "IS needs Inception"),
        ({"metrics": "is", "features": "dino"}, "Unknown feature network"),
        ({"metrics": "is", "num": 2}, "at least 4"),
        ({"nmu": 2}, "Did you mean 'evaluate.num'"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.evaluate(gaussian_model(), **options)


def test_stored_results_stand_only_while_all_they_depend_on_does(tiny_data, small_inception, tmp_path, monkeypatch):
    model, stats, drawn = gaussian_model(), tmp_path / "stats.npz", []
    before_each_batch(monkeypatch, drawn.append)

    def evaluate(**options):
        return ddpm.evaluate(model, "fid", stats, features=small_inception, num=5, steps=2, out=tmp_path, **options)

    np.savez(stats, mu=np.zeros(12), sigma=np.eye(12))
    first = evaluate()
    assert (evaluate(), len(drawn)) == (first, 1)
    assert (evaluate(overwrite=True), len(drawn)) == (first, 2)
    np.savez(stats, mu=np.ones(12), sigma=np.eye(12))
    assert evaluate()["fid"] > first["fid"] + 5


def test_a_finished_job_lets_go_of_its_files(tiny_data, small_inception):
    ddpm.evaluate(gaussian_model(), "fid", tiny_data, features=small_inception, num=5, steps=1)
    held = [os.path.realpath(path) for path in glob.glob("/proc/self/fd/*")]
    assert not [path for path in held if path.endswith("(deleted)") and "/samples/" in path]


def test_a_run_without_its_training_images_is_scored_on_others(tiny_run, held_out):
    model = ddpm.load(tiny_run)
    expected = ddpm.evaluate(model, "loss", validation=held_out)["loss"]
    model.config = ddpm.load_config(model.config, {"data.source": "/moved/away"})
    assert ddpm.evaluate(model, "loss", validation=held_out)["loss"] == expected
    with pytest.raises(ddpm.UserError, match="Give `reference`"):
        ddpm.evaluate(model, "loss")


def test_too_many_channels_are_refused_before_any_sample(monkeypatch):
    monkeypatch.delattr(executor, "generate")
    with pytest.raises(ddpm.UserError, match="not 5 channels"):
        ddpm.evaluate(gaussian_model({"data.channels": 5}), "is")


def test_watching_ends_though_the_last_checkpoint_is_damaged(tiny_run, tmp_path, monkeypatch):
    workdir = shutil.copytree(tiny_run, tmp_path / "run")
    (workdir / "checkpoints" / "step-00000006" / "ema.safetensors").write_text("cut")
    monkeypatch.delattr(watching, "sleep")
    assert [result["step"] for result in ddpm.watch(workdir, "loss")] == [4, 5]


def test_a_failed_grid_does_not_cost_the_evaluation(tiny_data, tmp_path):
    (tmp_path / "samples").write_text("in the way")
    config = tiny_config({"train.sample_every": 6, "evaluate": {"every": 6, "metrics": "loss"}})
    ddpm.train(config, tmp_path, data=tiny_data)
    assert ddpm.load(tmp_path / "best").origin.step == 6


def test_a_damaged_result_is_measured_again(tiny_run, tmp_path):
    model = ddpm.load(tiny_run)
    expected = ddpm.evaluate(model, "loss", out=tmp_path)
    (stored,) = tmp_path.glob("*/*.json")
    stored.write_text("{")
    assert ddpm.evaluate(model, "loss", out=tmp_path) == expected == json.loads(stored.read_text())


def test_a_note_says_when_the_runs_images_have_changed(tmp_path):
    np.save(data := tmp_path / "images.npy", random_images(9))
    ddpm.train(tiny_config({"train.steps": 1}), tmp_path / "run", data=data)
    model = ddpm.load(tmp_path / "run")
    assert not ddpm.evaluate(model, "loss")["notes"]
    assert not ddpm.evaluate(ddpm.load(tmp_path / "run", image_size=4), "loss")["notes"]
    np.save(data, random_images(8))
    assert "have changed" in ddpm.evaluate(model, "loss")["notes"][0]
