import gc
import os

import hypothesis
import numpy as np
import pytest

from ddpm.system.runtime import load_tensorflow

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.pop("TQDM_DISABLE", None)  # some tests read the progress bar
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # compiling takes longer than running
os.environ["CUDA_VISIBLE_DEVICES"] = ""
gc.set_threshold(100_000)  # as the commands do: tracing makes millions of objects
load_tensorflow()
gc.freeze()

import ddpm  # noqa: E402

ddpm.strategy(cpu_replicas=8)  # the CPU can only be split before TensorFlow first runs

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DDPM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    from support import random_images

    path = tmp_path_factory.mktemp("data") / "tiny.npy"
    np.save(path, random_images(21))
    return path


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, tiny_data):
    """A finished run of six steps. Copy it before changing it."""
    from support import tiny_config

    workdir = tmp_path_factory.mktemp("run")
    every_step = {"train.summary_every": 1, "train.checkpoint_secs": 0, "train.sample_every": 3}
    ddpm.train(tiny_config(every_step), workdir, data=tiny_data)
    return workdir


@pytest.fixture(scope="session")
def small_inception(tmp_path_factory):
    from support import write_small_inception

    return write_small_inception(tmp_path_factory.mktemp("inception") / "graph.pb")


@pytest.fixture(autouse=True)
def no_inception_download(monkeypatch):
    monkeypatch.setattr("ddpm.evaluation.inception.URL", "file:///no/such/archive.tar.gz")
