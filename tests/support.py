import functools
import io
import json
import runpy
import socket
import struct
import subprocess
import sys
import tarfile
import types
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import yaml
from PIL import Image, ImageCms

import ddpm
from ddpm.formats import checkpoints
from ddpm.model import DiffusionModel
from ddpm.system import strategies

ROOT = Path(__file__).parents[1]
HUB_MODEL = "google/ddpm-cifar10-32"
TINY = {
    "data.image_size": 8,
    "model.width": 8,
    "model.multipliers": [1],
    "model.blocks": 1,
    "model.attention_levels": [],
    "train.steps": 6,
    "train.batch_size": 8,
    "train.learning_rate": 1e-2,
    "train.warmup_steps": 0,
    "train.sample_every": 0,
    "train.sample_count": 4,
}


def reference(name):
    return np.load(ROOT / "tests" / "reference" / f"{name}.npz")


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}, which is too large to keep in the repository")
    return path


def tiny_config(overrides=None):
    return ddpm.load_config(ddpm.Config(), TINY | (overrides or {}))


def write_config(path, config):
    path.write_text(yaml.safe_dump(config.model_dump(mode="json")))
    return path


def random_images(count, shape=(8, 8, 3), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def write_folder(folder, names, seed=0):
    """A random picture under each name, which are returned."""
    images = random_images(len(names), seed=seed)
    for name, image in zip(names, images, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name)
    return images


def write_records(path, images, key="data"):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for image in images.transpose(0, 3, 1, 2):
            example = tf.train.Example()
            example.features.feature["shape"].int64_list.value.extend(image.shape)
            example.features.feature[key].bytes_list.value.append(image.tobytes())
            writer.write(example.SerializeToString())
    return path


def encoded(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write_parquet(path, images, labels, **others):
    """As Hugging Face's datasets does."""
    import pyarrow.parquet

    features = {"image": {"_type": "Image"}, "label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}
    columns = {"image": [{"bytes": encoded(image), "path": None} for image in images], "label": labels}
    table = pyarrow.table(columns | others, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=3)


def display_p3():
    """An ICC profile with sRGB's curve and Display P3's primaries, as XYZ under D50."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"rXYZ": (0.5151, 0.2412, -0.001), b"gXYZ": (0.292, 0.6922, 0.0419), b"bXYZ": (0.1571, 0.0666, 0.7841)}
    for tag, xyz in primaries.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def contents(folder):
    """Every file under the folder, hidden ones too."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_model(config, strategy=None, network=None):
    """No weight is zero, unlike in a fresh model, whose output hides most mistakes."""
    with (strategy or ddpm.strategy()).scope():
        model = DiffusionModel(config, network)
    weights = model.named_weights()
    model.assign_weights({name: w + 0.1 * normal(*w.shape, seed=i) for i, (name, w) in enumerate(weights.items())})
    return model


def model_with_network(config, network):
    """A model whose UNet is replaced by a known function of (x, t)."""
    model = random_model(config)
    model.unet.call = lambda x, t, **_: network(x, t)
    return model


@functools.cache
def example(name):
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))


class Stateful(keras.Model):
    """Stock layers with all that is awkward: random state, statistics, sparse and missing gradients, a penalty."""

    def __init__(self, width=4, rate=0.5, sizes=(3,), **kwargs):
        super().__init__(**kwargs)
        self.first = keras.layers.Conv2D(width, sizes[0], padding="same", kernel_regularizer="l2")
        self.norm, self.dropout = keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(rate)
        self.told = {"time": keras.layers.Embedding(1000, width), "label": keras.layers.Embedding(3, width)}
        self.unused = self.add_weight((2,))
        self.last = keras.layers.Dense(3)

    def call(self, x, t, labels=None):
        told = self.told["time"](t) + self.told["label"](0 * t if labels is None else labels + 1)
        return self.last(self.dropout(self.norm(self.first(x)) + told[:, None, None]))


def gaussian_model(overrides=None, spread=0.25):
    """The exact denoiser for images of independent N(0, spread^2) pixels, in the configured parameterisation."""
    from ddpm.diffusion.process import at

    def network(x, t):
        signal, noise = at(model.schedule.alpha, t), at(model.schedule.sigma, t)
        variance = (signal * spread) ** 2 + noise**2
        return model.parameterisation.target(x * signal * spread**2 / variance, x * noise / variance, t)

    model = model_with_network(tiny_config(overrides), network)
    return model


def class_model(overrides=None, strategy=None):
    """The exact denoiser for pixels of N(mean, 0.1^2), where the mean is -0.2 for "dark", 0.2 for "Light", else 0."""
    from ddpm.diffusion.process import at

    def network(x, t, labels=None, **_):
        mean = 0 if labels is None else tf.gather([0, -0.2, 0.2], labels + 1)[:, None, None, None]
        signal, noise = at(model.schedule.alpha, t), at(model.schedule.sigma, t)
        return mean + (x - signal * mean) * signal * 0.01 / (0.01 * signal**2 + noise**2)

    settings = {"model.conditional": True, "model.classes": ["dark", "Light"], "diffusion.prediction": "xstart"}
    model = random_model(tiny_config(settings | (overrides or {})), strategy)
    model.unet.call = network
    return model


def before_each_batch(monkeypatch, action):
    """Call `action(x)` whenever a batch of samples is about to become pixels."""
    to_pixels = DiffusionModel.to_pixels
    monkeypatch.setattr(DiffusionModel, "to_pixels", lambda model, x: (action(x), to_pixels(model, x))[1])


def interrupt_batch(monkeypatch, number):
    """Ctrl-C during that batch of samples, counted from 0. Returns the sizes of all batches."""
    sizes = []

    def count(x):
        sizes.append(len(x))
        if len(sizes) == number + 1:
            raise KeyboardInterrupt

    before_each_batch(monkeypatch, count)
    return sizes


def assert_close(actual, expected, relative):
    """The largest error, relative to the largest expected value."""
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=relative * np.abs(expected).max())


def command(*arguments):
    return [sys.executable, "-m", "ddpm", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def write_small_inception(path):
    """A frozen graph with the real one's tensor names. Its features are the means of a 2x2 grid of colour patches."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 299, 299, 3], name="Mul")
        pooled = tf.reshape(tf.nn.avg_pool2d(x, 149, 149, "VALID"), [-1, 1, 1, 12], name="pool_3")
        tf.matmul(tf.reshape(pooled, [-1, 12]), 5 * normal(12, 7), name="logits")
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def final_state(workdir):
    checkpoint = checkpoints.open_checkpoint(checkpoints.finished(str(workdir))[-1])
    return {group: checkpoint.read(group) for group in ("raw", "ema", "optimizer")}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def tpu_strategy_without_hardware(cores=8, cores_per_replica=1):
    """The real TPUStrategy on chips of two cores. Graphs trace under it, but can't run."""

    class Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
        def get_tpu_system_metadata(self):
            names = [f"/job:localhost/replica:0/task:0/device:TPU:{i}" for i in range(cores)]
            devices = [types.SimpleNamespace(name=name) for name in names]
            return types.SimpleNamespace(num_cores=cores, num_hosts=1, num_of_cores_per_host=cores, devices=devices)

    mesh = {2: [1, 1, 1, 2], 8: [2, 2, 1, 2]}[cores]
    topology = tf.tpu.experimental.Topology(mesh_shape=mesh, device_coordinates=[list(np.ndindex(*mesh))])
    tf.config.set_soft_device_placement(True)
    return strategies.tpu_strategy(Resolver(tf.train.ClusterSpec({})), topology, cores_per_replica)
