"""Sets that don't fit in the cache, and patches of large images."""

import collections
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
import tifffile
from PIL import Image
from support import encoded, final_state, random_images, tiny_config, write_parquet, write_records, write_tar

import ddpm
from ddpm.data import shards
from ddpm.data.augmentation import augment
from ddpm.data.opening import training_images
from ddpm.data.pipeline import training_batches
from ddpm.io import files
from ddpm.system import randomness

COUNT = 96
IMAGES, LABELS = random_images(COUNT), np.arange(COUNT) // 48
IMAGES[:, 0, 0, 0] = np.arange(COUNT)
PARTS = np.split(np.arange(COUNT), 4)


class DdpmTestShards(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"image": tfds.features.Image(shape=(8, 8, 3)), "label": tfds.features.ClassLabel(num_classes=2)}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        return ((number, {"image": IMAGES[number], "label": LABELS[number]}) for number in range(COUNT))


def write_shards(kind, folder):
    folder.mkdir()
    if kind == "tfds":
        builder = DdpmTestShards(data_dir=folder)
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(num_shards=12, try_download_gcs=False)
        )
        return builder.data_dir
    for number, part in enumerate(PARTS):
        path = folder / f"train-{number}.{kind}"
        if kind == "tar":
            members = {f"{i:02}.png": encoded(IMAGES[i]) for i in part}
            write_tar(path, members | {f"{i:02}.cls": b"%d" % LABELS[i] for i in part})
        elif kind == "parquet":
            write_parquet(path, IMAGES[part], LABELS[part])
        else:
            write_records(path, IMAGES[part])
    return folder


def load(source, **settings):
    return training_images(tiny_config({"data": {"source": str(source), "image_size": 8, **settings}}).data)


def take(batches, count):
    return np.stack([images for images, _ in batches.take(count).as_numpy_iterator()])


@pytest.fixture
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DDPM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DDPM_CACHE_GB", str(IMAGES.nbytes / 2e9))
    monkeypatch.setattr(shards, "REMOTE_BLOCK_BYTES", 1000)
    return tmp_path / "cache"


@pytest.mark.parametrize("prefix", ["", "file://"])
@pytest.mark.parametrize("kind", ["tfrecords", "tar", "parquet", "tfds"])
def test_a_set_that_does_not_fit_is_read_where_it_lies(kind, prefix, small_cache, tmp_path):
    images = load(f"{prefix}{write_shards(kind, tmp_path / 'set')}")
    assert "where they lie" in images.summary() and not list(small_cache.rglob("pixels"))
    batches = take(training_batches(images, 10, 0), 20).reshape(-1, 8, 8, 3)
    epochs = batches[: 2 * COUNT, 0, 0, 0].reshape(2, COUNT)
    assert (np.sort(epochs) == np.arange(COUNT)).all() and (epochs[0] != epochs[1]).mean() > 0.9
    np.testing.assert_array_equal(batches, IMAGES[batches[:, 0, 0, 0]])
    assert np.abs(LABELS[epochs].reshape(-1, 24).mean(axis=1) - 0.5).mean() < 0.25  # in the files it is 0.5
    np.testing.assert_array_equal(take(training_batches(images, 10, 0, 13), 7).reshape(-1, 8, 8, 3), batches[130:])
    if kind != "tfrecords":
        np.testing.assert_array_equal(images.labels, LABELS[images.read(range(COUNT))[:, 0, 0, 0]])


def test_each_host_reads_only_its_own_blocks_and_each_once(small_cache, tmp_path, monkeypatch):
    images, read = load(f"file://{write_shards('tfrecords', tmp_path / 'set')}"), files.read_part
    whole, reads = take(training_batches(images, 8, 0), 12), collections.Counter()
    monkeypatch.setattr(files, "read_part", lambda *place: reads.update([place]) or read(*place))
    monkeypatch.setattr(tf.data.Dataset, "prefetch", lambda batches, _: batches)
    halves = [take(training_batches(images, 8, 0, share=share), 12) for share in (slice(4), slice(4, 8))]
    np.testing.assert_array_equal(np.concatenate(halves, axis=1), whole)
    assert images.block_sizes.max() > 2 and reads.total() <= len(images.block_sizes) + 7  # lanes meet inside blocks


def test_a_streamed_run_is_the_cached_one_and_resumes_as_it_began(small_cache, tmp_path, monkeypatch):
    folder, config = write_shards("tar", tmp_path / "set"), tiny_config({"model.conditional": True})
    assert ddpm.train(config, tmp_path / "a", data=folder, overrides={"train.steps": 3}).config.data.stream
    monkeypatch.delenv("DDPM_CACHE_GB")
    streamed, cached = (ddpm.train(config, tmp_path / name, data=folder) for name in "ab")
    assert streamed.config.data.stream and not cached.config.data.stream
    np.testing.assert_equal(final_state(tmp_path / "a"), final_state(tmp_path / "b"))
    assert ddpm.evaluate(streamed, "loss", num=9)["loss"] == ddpm.evaluate(cached, "loss", num=9)["loss"]


def test_a_damaged_record_is_named_and_never_trained_on(small_cache, tmp_path, capsys):
    path = write_records(tmp_path / "a.tfrecords", IMAGES)
    path.write_bytes(path.read_bytes().replace(IMAGES[5, ..., 1].tobytes(), bytes(64)))
    np.testing.assert_array_equal(load(path).read([4, 5]), IMAGES[[4, 6]])
    assert "record 5: it fails its checksum" in capsys.readouterr().err


def test_a_streamed_sets_range_is_that_of_every_image(small_cache, tmp_path, monkeypatch):
    monkeypatch.setattr("ddpm.data.streamed.SURVEYED_IMAGES", 2)
    deep = IMAGES[..., 0].astype(np.uint16) + 300
    deep[40, 3, 3] = 9000
    write_tar(tmp_path / "a.tar", {f"{number:02}.png": encoded(image) for number, image in enumerate(deep)})
    assert load(tmp_path / "a.tar", stream=True).values == ("uint16", (300, 9000), ())


def write_coordinates(folder):
    """Each pixel holds its image's number, row and column."""
    folder.mkdir()
    for number, size in enumerate([(9, 30), (24, 17), (7, 50)]):
        pixels = np.stack([np.full(size, number), *np.indices(size)], axis=-1).astype(np.uint16)
        tifffile.imwrite(folder / f"{number}.tif", pixels, photometric="rgb")
    return folder


@pytest.mark.parametrize("stream", [False, True])
def test_patches_are_fresh_unscaled_and_a_function_of_the_step(tmp_path, stream):
    folder = write_coordinates(tmp_path / "set")
    images = load(shutil.make_archive(tmp_path / "a", "tar", folder), crop=True, stream=stream, range=[0, 50])
    patches = take(training_batches(images, 50, 0), 150)
    corners = patches[:, :, :1, :1]
    np.testing.assert_array_equal(
        patches - corners, np.broadcast_to(np.dstack([np.zeros((8, 8)), *np.indices((8, 8))]), patches.shape)
    )
    everywhere = {(0, y, x) for y in range(2) for x in range(23)} | {(1, y, x) for y in range(17) for x in range(10)}
    assert set(map(tuple, corners.reshape(-1, 3).astype(int).tolist())) == everywhere
    np.testing.assert_array_equal(take(training_batches(images, 50, 0, 58, slice(20, 30)), 2), patches[58:60, 20:30])
    assert (take(training_batches(images, 50, 1), 1) != patches[:1]).any()


def test_evaluation_sees_large_images_as_tiles_with_their_labels(tmp_path):
    large = random_images(2, (17, 25, 3))
    for name, image in {"a/1.png": large[0], "b/1.png": large[1], "b/small.png": large[1, :5]}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / name)
    images = load(tmp_path, crop=True)
    tiles = large[:, :16, :24].reshape(2, 2, 8, 3, 8, 3).swapaxes(2, 3).reshape(12, 8, 8, 3)
    np.testing.assert_array_equal(images.read(range(images.count)), tiles)
    assert images.labels.tolist() == [0] * 6 + [1] * 6 and "smaller than a patch" in images.summary()
    assert images.count_among(ddpm.prepare(tiles[4:9])) == 5


@pytest.mark.parametrize(
    ("settings", "turns", "mirrors"),
    [
        ({"flip_vertical": True}, [0], [0]),
        ({"quarter_turns": True}, range(4), []),
        ({"quarter_turns": True, "flip": True}, range(4), [1]),
    ],
)
def test_flips_and_turns_are_equally_likely(settings, turns, mirrors):
    image, data = np.arange(4.0).reshape(2, 2, 1), tiny_config({"data": {"flip": False, **settings}}).data
    results = augment(data, tf.constant([image] * 2000), lambda purpose: randomness.key(0, purpose, 0, tf.range(2000)))
    found, counts = np.unique(results, axis=0, return_counts=True)
    expected = [np.rot90(each, turn) for each in (image, *(np.flip(image, axis) for axis in mirrors)) for turn in turns]
    np.testing.assert_array_equal(found, np.unique(expected, axis=0))
    np.testing.assert_allclose(counts, 2000 / len(expected), rtol=0.2)


def test_a_shard_that_goes_during_training_is_named(small_cache, tmp_path):
    class Remove(ddpm.Callback):
        def on_step(self, step, scalars):
            (folder / "train-1.tfrecords").unlink(missing_ok=True)

    folder, config = (
        write_shards("tfrecords", tmp_path / "set"),
        tiny_config({"train.steps": 99, "train.summary_every": 1}),
    )
    with pytest.raises(OSError, match=r"^.Errno 2. No such file.*train-1.tfrecords'$"):
        ddpm.train(config, tmp_path / "run", data=folder, callbacks=[Remove()])
