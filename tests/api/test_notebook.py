"""The Python API as a notebook uses it: many models and calls in one process, which is otherwise left as it was."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support import gaussian_model, random_images, tiny_config, write_config

import ddpm

LEFT_ALONE = """
import gc, logging, os, random, signal, sys, warnings
import numpy as np, tensorflow as tf, keras
from absl import flags

def state():
    return [
        dict(os.environ), list(logging.root.handlers), logging.root.manager.disable, tf.get_logger().level,
        list(warnings.filters), [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)], gc.get_threshold(),
        random.getstate(), np.random.get_state()[1].tolist(), flags.FLAGS.is_parsed(), keras.config.dtype_policy().name,
        tf.config.get_soft_device_placement(), tf.distribute.has_strategy(),
    ]

before = state()
import ddpm
print("called", file=sys.stderr)
model = ddpm.train("tiny.yaml", "run", data=np.random.default_rng(0).integers(0, 256, (9, 8, 8, 3), np.uint8))
for count in range(1, 8):
    ddpm.sample(model, count, steps=1)
ddpm.evaluate(model, "fid,kid,bpd,nearest", features=sys.argv[1], num=4, steps=1)
ddpm.export(model, "served", "saved_model", steps=1)
assert state() == before, [pair for pair in zip(before, state()) if pair[0] != pair[1]]
"""


def test_nothing_global_changes_and_no_library_chatters(small_inception, tmp_path):
    write_config(tmp_path / "tiny.yaml", tiny_config({"train.steps": 1}))
    script = [sys.executable, "-c", LEFT_ALONE, small_inception]
    result = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ":tensorflow:" not in result.stderr.split("called")[1]


@pytest.mark.parametrize("recompute", [False, True])
def test_a_dropped_model_leaves_no_graph_of_its_network(tiny_data, tmp_path, recompute):
    """A graph that stays keeps the memory of every weight that it reads."""

    def convolutions():
        gc.collect()
        gc.collect()  # the first only takes TensorFlow's graphs apart
        return sum(type(found) is tf.Operation and found.type == "Conv2D" for found in gc.get_objects())

    before = convolutions()
    model = ddpm.train(tiny_config({"train.steps": 1, "model.recompute": recompute}), tmp_path, data=tiny_data)
    ddpm.sample(model, 1, steps=1)
    assert convolutions() > before
    del model
    assert convolutions() <= before


def test_arrays_and_dicts_stand_for_files(tiny_run, tiny_data, tmp_path):
    settings = tiny_config().model_dump(exclude_unset=True) | {"seed": 1}
    model = ddpm.train(settings, tmp_path, data=np.load(tiny_data), overrides="seed=0")
    assert model.digest() == ddpm.load(tiny_run).digest() and settings["seed"] == 1
    np.testing.assert_array_equal(np.load(*tmp_path.glob("data-*.npy")), np.load(tiny_data))
    assert ddpm.evaluate(model, "loss")["loss"] == ddpm.evaluate(model, "loss", tiny_data)["loss"]
    copies = np.load(tiny_data)[:4]
    assert ddpm.evaluate(samples=copies, metrics="nearest", reference=np.load(tiny_data))["nearest"] == 0
    assert ddpm.evaluate(samples=random_images(4, seed=9), metrics="nearest", reference=tiny_data)["nearest"] > 50


def test_numpy_integers_count_as_numbers(tmp_path):
    model, (steps, num, seed) = gaussian_model(), np.arange(2, 5)
    ddpm.save_samples(model, tmp_path / "a.npz", num, steps=steps, seed=seed)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["arr_0"], ddpm.sample(model, 3, steps=2, seed=4))


@pytest.mark.parametrize(
    "call",
    [ddpm.sample, ddpm.progression, ddpm.evaluate]
    + [lambda path, f=f: f(path, "a") for f in (ddpm.save_samples, ddpm.export, ddpm.vary)]
    + [lambda path: ddpm.calibrate(path, "a.json")],
)
def test_a_path_in_place_of_a_model(call):
    with pytest.raises(ddpm.UserError, match=r"ddpm\.load"):
        call("runs/a")


def test_keras_on_another_backend_is_named(monkeypatch, tiny_data):
    monkeypatch.setattr("keras.config.backend", lambda: "jax")
    with pytest.raises(ddpm.UserError, match="KERAS_BACKEND=tensorflow"):
        ddpm.prepare(tiny_data)


def test_a_pillow_image_is_read_as_its_file_is(tmp_path):
    model, image = gaussian_model(), Image.fromarray(random_images(1, (12, 20, 3))[0]).quantize(16)
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(ddpm.vary(model, image, 0.1), ddpm.vary(model, tmp_path / "a.png", 0.1))


@pytest.mark.parametrize(("channels", "value", "message"), [(5, 0.5, "made into 5"), (3, 7.0, "not within 0 to 1")])
def test_a_pillow_image_that_cannot_be_used_is_refused(channels, value, message):
    with pytest.raises(ddpm.UserError, match=message):
        ddpm.vary(gaussian_model({"data.channels": channels}), Image.new("F", (8, 8), value))
