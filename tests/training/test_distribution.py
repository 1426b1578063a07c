"""However the batch is divided, the run is the same to rounding."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import assert_close, command, final_state, free_port, normal, random_model, tiny_config, write_config

import ddpm
from ddpm.formats import checkpoints
from ddpm.training.gradients import microbatch_size

SETTINGS = {"model.dropout": 0, "train.steps": 4, "train.learning_rate": 1e-3}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("start"), random_model(tiny_config(SETTINGS))
    checkpoints.write(str(folder), 0, model.config, {"ema": model.named_weights()}, {})
    return folder


@pytest.fixture(scope="module")
def train(tiny_data, start, tmp_path_factory):
    def run(overrides=None, replicas=1, workdir=None):
        workdir, strategy = workdir or tmp_path_factory.mktemp("run"), ddpm.strategy(cpu_replicas=replicas)
        ddpm.train(
            tiny_config(SETTINGS | (overrides or {})), workdir, data=tiny_data, init_from=start, strategy=strategy
        )
        return workdir

    return run


@pytest.fixture(scope="module")
def one_replica(train):
    return train()


def assert_same_run(workdir, expected):
    for group, values in final_state(expected).items():
        for name, actual in final_state(workdir)[group].items():
            if "key.bias" not in name:  # it has no effect, so Adam moves it by the sign of rounding errors
                np.testing.assert_allclose(actual, values[name], rtol=1e-4, atol=5e-6, err_msg=f"{group} {name}")


@pytest.mark.parametrize(
    ("overrides", "replicas"),
    [({}, 8), ({"train.microbatch_size": 3}, 1), ({"train.microbatch_size": 2, "model.recompute": True}, 2)],
)
def test_replicas_accumulation_and_recomputation(train, one_replica, overrides, replicas):
    assert_same_run(train(overrides, replicas), one_replica)


def test_a_run_is_extended_on_another_replica_count(train, one_replica):
    assert_same_run(train(replicas=4, workdir=train({"train.steps": 2}, replicas=2)), one_replica)


def two_workers(folder, workdirs, *arguments):
    """Each one's exit status and stderr."""
    cluster, workers = {"worker": [f"127.0.0.1:{free_port()}" for _ in workdirs]}, []
    for index, workdir in enumerate(workdirs):
        task = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}
        line = command("train", *arguments, "--workdir", workdir)
        workers.append(subprocess.Popen(line, cwd=folder, env=os.environ | task, stderr=subprocess.PIPE, text=True))
    try:
        return [(worker.wait(timeout=200), worker.stderr.read()) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


def test_workers_resume_together_or_not_at_all(train, tiny_data, one_replica, tmp_path):
    train({"train.steps": 2}, workdir=tmp_path / "run")
    arguments = "--config", write_config(tmp_path / "a.yaml", tiny_config(SETTINGS)), "--data", tiny_data
    for status, said in two_workers(tmp_path, ["run", "elsewhere"], *arguments):
        assert status == 2 and "see different checkpoints" in said
    for status, said in two_workers(tmp_path, ["run", "run"], *arguments):
        assert status == 0 and "from step 2" in said
    assert_same_run(tmp_path / "run", one_replica)


def test_two_worker_processes(tiny_data, start, one_replica, small_inception, tmp_path):
    evaluation = {"every": 4, "features": str(small_inception), "num": 5, "steps": 2, "metrics": "fid,loss"}
    config = write_config(
        tmp_path / "a.yaml", tiny_config(SETTINGS | {"train.sample_every": 4, "evaluate": evaluation})
    )
    arguments = "--config", config, "--data", tiny_data, "--init_from", start
    assert [status for status, _ in two_workers(tmp_path, ["w0", "w1"], *arguments)] == [0, 0]
    assert not (tmp_path / "w1").exists()
    assert_same_run(tmp_path / "w0", one_replica)
    found = json.loads(next(tmp_path.glob("w0/evaluation/*/*.json")).read_text())
    expected = ddpm.evaluate(ddpm.load(tmp_path / "w0"))
    assert (found["fid"], found["loss"]) == pytest.approx((expected["fid"], expected["loss"]), rel=1e-3)


def test_a_coordinator_feeds_a_remote_worker_as_on_a_pod(tiny_data, start, one_replica, tmp_path):
    """Everything runs on the worker by default, but the data and the summaries must stay with the coordinator."""
    address = f"127.0.0.1:{free_port()}"
    cluster = f"tf.train.ClusterSpec({{'worker': ['{address}']}})"
    config = write_config(tmp_path / "a.yaml", tiny_config(SETTINGS | {"train.sample_every": 4}))
    coordinator = f"""
import ddpm, tensorflow as tf
tf.config.experimental_connect_to_cluster(tf.distribute.cluster_resolver.SimpleClusterResolver({cluster}, "{address}"))
strategy = tf.distribute.OneDeviceStrategy("/job:worker/replica:0/task:0/device:CPU:0")
model = ddpm.train("{config}", "run", data="{tiny_data}", init_from="{start}", strategy=strategy)
assert "job:worker" in model.weights[0].value.device and ddpm.evaluate(model, "loss")["loss"] > 0
"""
    (tmp_path / "worker").mkdir()
    serve = f"import tensorflow as tf; tf.distribute.Server({cluster}).join()"
    worker = subprocess.Popen([sys.executable, "-c", serve], cwd=tmp_path / "worker")
    try:
        subprocess.run([sys.executable, "-c", coordinator], cwd=tmp_path, check=True, timeout=200)
    finally:
        worker.kill()
    assert list(tmp_path.glob("run/events.*")) and not list((tmp_path / "worker").iterdir())
    assert_same_run(tmp_path / "run", one_replica)


def test_bfloat16_stays_near_float32(train, one_replica):
    workdir, x = train({"model.precision": "bfloat16"}), normal(2, 8, 8, 3)
    exact, rounded = (ddpm.load(workdir, precision=name).unet(x, [1, 900]).numpy() for name in ("float32", None))
    assert rounded.dtype == np.float32 and (rounded != exact).any()
    assert_close(rounded, exact, 0.03)
    assert_close(exact, ddpm.load(one_replica).unet(x, [1, 900]).numpy(), 0.01)


def test_a_cpu_takes_large_images_a_few_at_a_time():
    config = ddpm.load_config("celebahq256")
    assert [microbatch_size(config, 64, kind) for kind in ("CPU", "TPU")] == [1, 64]
