"""gs:// paths, against a stand-in for an account that has rights to a bucket's objects and none to the bucket."""

import os
import subprocess
import sys

import pytest
import tensorflow as tf
from support import tiny_config

import ddpm
from ddpm.io import files, lease
from ddpm.io.summaries import Summaries


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """gs://bucket is this folder. As in TensorFlow's source, `makedirs` climbs until it finds something."""
    root = tmp_path / "bucket"
    root.mkdir()

    def local(path):
        if not str(path).startswith("gs://"):
            return path
        if path.rstrip("/") == "gs://bucket" or not path.startswith("gs://bucket/"):
            raise tf.errors.PermissionDeniedError(None, None, "403")
        return path.replace("gs://bucket", str(root))

    def makedirs(path):
        while not os.path.exists(local(path)):
            path = os.path.dirname(path)

    def copy(source, target, overwrite, real=tf.io.gfile.copy):
        os.makedirs(os.path.dirname(local(target)), exist_ok=True)
        real(source, local(target), overwrite)

    def writer(folder, real=tf.summary.create_file_writer, **options):
        makedirs(folder)
        return real(local(folder), **options)

    for name in ("stat", "listdir", "remove", "rmtree", "rename", "glob", "GFile"):
        real = getattr(tf.io.gfile, name)
        monkeypatch.setattr(tf.io.gfile, name, lambda *arguments, real=real: real(*map(local, arguments)))
    monkeypatch.setattr(tf.io.gfile, "mkdir", lambda path: os.makedirs(local(path), exist_ok=True))
    monkeypatch.setattr(tf.io.gfile, "makedirs", makedirs)
    monkeypatch.setattr(tf.io.gfile, "copy", copy)
    monkeypatch.setattr(tf.summary, "create_file_writer", writer)
    monkeypatch.setattr(lease, "HEARTBEAT_SECS", 0.5)
    return root


def test_a_run_and_its_samples_need_no_right_to_the_bucket(bucket, tiny_data, capsys):
    model = ddpm.train(tiny_config({"train.sample_every": 6}), "gs://bucket/new/run", data=tiny_data)
    ddpm.save_samples(model, "gs://bucket/grid.png", 4, steps=12)
    assert "not written" not in capsys.readouterr().err and list(bucket.glob("new/run/events.*"))
    assert ddpm.load(bucket / "new" / "run").digest() == model.digest() and (bucket / "grid.png").exists()


def test_an_unwritable_workdir_is_found_before_any_data_is_read(bucket, tmp_path):
    (tmp_path / "damaged.npy").write_text("reading this would fail first")
    with pytest.raises(ddpm.UserError, match=r"Can't write in 'gs://other/run' \(403\)"):
        ddpm.train(tiny_config(), "gs://other/run", data=tmp_path / "damaged.npy")


def test_a_failed_upload_names_its_destination(bucket):
    with pytest.raises(OSError, match="gs://other/a"):
        files.write("gs://other/a", b"")


def test_no_remote_event_file_grows_without_end(bucket, monkeypatch):
    monkeypatch.setattr("ddpm.io.summaries.VALUES_IN_A_REMOTE_FILE", 4)
    summaries = Summaries("gs://bucket/run")
    for step in range(6):
        summaries.write({step: {"a": 1.0, "b": 2.0}})
    assert len(list(bucket.glob("run/events.*"))) == 3


def test_tensorflow_loads_with_its_read_cache_off_unless_the_user_set_it():
    probe = """
import importlib, os
from ddpm.system import runtime
importlib.import_module = lambda _: print(*(os.environ[f"GCS_READ_CACHE_{key}_SIZE_MB"] for key in ("MAX", "BLOCK")))
runtime.load_tensorflow()
"""
    environment = os.environ | {"GCS_READ_CACHE_BLOCK_SIZE_MB": "3"}
    assert subprocess.check_output([sys.executable, "-c", probe], env=environment, text=True).startswith("0 3\n")
