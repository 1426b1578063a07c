import numpy as np
import pytest
import tensorflow_datasets as tfds
from support import free_port, random_images, tiny_config

import ddpm

IMAGES = random_images(9)


class DdpmTestShapes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        label = tfds.features.ClassLabel(names=["round", "square"])
        features = tfds.features.FeaturesDict({"image": tfds.features.Image(shape=(8, 8, 3)), "label": label})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, _):
        return {"train": self._generate_examples(range(7)), "test": self._generate_examples(range(7, 9))}

    def _generate_examples(self, indices):
        return ((index, {"image": IMAGES[index], "label": index % 2}) for index in indices)


class DdpmTestUnreachable(DdpmTestShapes):
    def _split_generators(self, downloads):
        return downloads.download(f"http://127.0.0.1:{free_port()}/shapes.zip")


def test_no_network_is_reported_without_minutes_of_retries(tmp_path, monkeypatch):
    pauses = []
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("urllib3.util.Retry._sleep_backoff", lambda retry: pauses.append(retry.get_backoff_time()))
    with pytest.raises(ddpm.UserError, match="Check the network"):
        ddpm.prepare("ddpm_test_unreachable", tfds_dir=str(tmp_path))
    assert 0 < sum(pauses) < 10


def test_a_data_set_is_built_read_and_trained_on(tmp_path):
    folder = str(tmp_path / "tfds")
    images = ddpm.prepare("ddpm_test_shapes", tfds_dir=folder)
    np.testing.assert_array_equal(images.read(range(images.count)), IMAGES[:7])
    assert (images.classes, images.labels.tolist()) == (["round", "square"], [0, 1, 0, 1, 0, 1, 0])
    assert ddpm.prepare("tfds:ddpm_test_shapes:1.0.0", split="train[:3]", tfds_dir=folder).count == 3
    assert ddpm.prepare(f"{folder}/ddpm_test_shapes/1.0.0", split="test").count == 2
    with pytest.raises(ddpm.UserError, match=r"no split 'tset'\. Did you mean 'test'"):
        ddpm.prepare("ddpm_test_shapes", split="tset", tfds_dir=folder)

    config = tiny_config({"data.source": "tfds:ddpm_test_shapes", "data.tfds_dir": folder, "train.steps": 1})
    ddpm.train(config, tmp_path / "run")  # with fewer images than a batch
    assert ddpm.load(tmp_path / "run").config.data.source == "tfds:ddpm_test_shapes"


def test_a_manual_download_says_what_and_where(tmp_path):
    with pytest.raises(
        ddpm.UserError, match=rf"(?s)manual download into {tmp_path}/downloads/manual.*data\d+x\d+\.tar"
    ):
        ddpm.prepare(ddpm.load_config("celebahq256").data.source, tfds_dir=str(tmp_path))


def test_unknown_names():
    with pytest.raises(ddpm.UserError, match="Did you mean 'cifar10'"):
        ddpm.prepare("tfds:cifra10")
    with pytest.raises(ddpm.UserError, match="no file, folder or tensorflow-datasets set"):
        ddpm.prepare("my_photos")
