"""Data sets of tensorflow-datasets, by name or by their prepared folder."""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import downloader

from ddpm.data.source import FILES_PER_CHUNK, Blocks, Chunk, Encoded, Source, decode_chunk
from ddpm.data.targets import Target
from ddpm.errors import UserError, first_line, suggestion
from ddpm.io import cache, files
from ddpm.system import progress
from ddpm.system.runtime import on_this_machine

# With its own ten, it takes over three minutes to report that there is no network.
RETRIES = 4


def is_registered(name: str) -> bool:
    # Community data sets are left out, as listing them goes to the network.
    return name.split("/")[0].split(":")[0] in tfds.list_builders(with_community_datasets=False)


def by_name(name: str, split: str, data_dir: str | None) -> "TfdsSource":
    """Download and prepare the data set if that hasn't been done."""
    data_dir = data_dir and files.normalise(data_dir)
    root = data_dir or os.path.expanduser(tfds.core.constants.DATA_DIR)
    family = name.split("/")[0].split(":")[0]
    if not is_registered(name) and not files.is_folder(os.path.join(root, family)):
        known = tfds.list_builders(with_community_datasets=False)
        hint = suggestion(family, known)
        hint = hint if hint.startswith("Did") else "Check the name, and data.tfds_dir."
        raise UserError(f"tensorflow-datasets has no data set '{family}'. {hint}")
    try:
        builder = tfds.builder(name, data_dir=root)
    except (ValueError, AssertionError, tfds.core.DatasetNotFoundError) as error:
        raise UserError(f"tensorflow-datasets can't open '{name}': {first_line(error)}.") from None
    if not builder.is_prepared():
        _prepare(builder, root)
    return TfdsSource(builder, split)


def by_folder(folder: str, split: str) -> "TfdsSource":
    return TfdsSource(tfds.builder_from_directory(files.real(folder) if files.is_remote(folder) else folder), split)


def _prepare(builder: Any, root: str) -> None:
    manual = os.path.join(root, "downloads", "manual")
    instructions = " ".join((builder.MANUAL_DOWNLOAD_INSTRUCTIONS or "").split()).replace("manual_dir", manual)
    if instructions and not files.names_in(manual):
        raise UserError(f"'{builder.info.full_name}' needs a manual download into {manual}.\n{instructions}")
    usual_retries, downloader.MAX_RETRIES = downloader.MAX_RETRIES, RETRIES
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare()
    except Exception as error:  # each data set's own code runs here
        remedy = instructions or f"Check the network, or copy a prepared data set to {builder.data_dir}."
        raise UserError(f"Can't prepare '{builder.info.full_name}' ({first_line(error)}).\n{remedy}") from error
    finally:
        downloader.MAX_RETRIES = usual_retries


class TfdsSource(Source):
    def __init__(self, builder: Any, split: str) -> None:
        super().__init__(str(builder.data_dir), split)
        self._builder, self.has_splits = builder, True
        try:
            self.count = int(builder.info.splits[split].num_examples)
        except (KeyError, ValueError, AssertionError):
            hint = suggestion(split, map(str, builder.info.splits))
            raise UserError(f"'{builder.info.full_name}' has no split '{split}'. {hint}") from None
        self._image = self._feature(tfds.features.Image, "image")
        self._label = self._feature(tfds.features.ClassLabel, "label")
        if self._image is None:
            raise UserError(f"'{builder.info.full_name}' has no image feature, or several. Choose another data set.")
        if self._label:
            self.classes = builder.info.features[self._label].names

    def fingerprint(self) -> Any:
        return files.version(os.path.join(self._builder.data_dir, "dataset_info.json"))

    def read(self, target: Target) -> Iterator[Chunk]:
        examples = self._builder.as_dataset(
            split=self.split,
            decoders={self._image: tfds.decode.SkipDecoding()},
            read_config=tfds.ReadConfig(try_autocache=False),
        )
        pairs = examples.map(lambda example: (example[self._image], example[self._label] if self._label else -1))
        for number, (encoded, labels) in enumerate(pairs.batch(FILES_PER_CHUNK).as_numpy_iterator()):
            items = [
                Encoded(f"example {index}", functools.partial(io.BytesIO, content), label if label >= 0 else None)
                for index, (content, label) in enumerate(zip(encoded, labels, strict=True), number * FILES_PER_CHUNK)
            ]
            yield decode_chunk(items, target)

    def blocks(self) -> Blocks | None:
        """A block is a shard, as the place of a record in one isn't stored."""
        if self._builder.info.file_format != tfds.core.FileFormat.TFRECORD:
            return None
        shards = self._builder.info.splits[self.split].file_instructions

        def column(at: int, name: str) -> list[Any]:
            with on_this_machine():
                records = tf.data.TFRecordDataset(shards[at].filename).skip(shards[at].skip).take(shards[at].take)
                features = [tf.train.Example.FromString(r).features.feature[name] for r in records.as_numpy_iterator()]
            return [(feature.bytes_list.value or feature.int64_list.value)[0] for feature in features]

        def read(at: int) -> list[Encoded]:
            contents = enumerate(column(at, str(self._image)))
            return [
                Encoded(f"{shards[at].filename}, record {i}", functools.partial(io.BytesIO, c)) for i, c in contents
            ]

        def write_labels(path: str) -> None:
            progress.say("Reading every example's label, once")
            with files.writing(path) as file:
                np.save(file, np.concatenate([column(at, str(self._label)) for at in range(len(shards))]))

        def labels() -> np.ndarray | None:
            if not self._label:
                return None
            with cache.intact(
                cache.path_for("indexes", [self.name, self.split, self.fingerprint()]), write_labels
            ) as path:
                found = np.load(path)
            return found if found.min() >= 0 else None

        counts = np.array([shard.take if shard.take >= 0 else shard.examples_in_shard - shard.skip for shard in shards])
        whole = self._builder.info.dataset_size / self._builder.info.splits.total_num_examples
        return Blocks(counts, int(whole * counts.sum()), read, labels)

    def _feature(self, kind: type, usual_name: str) -> str | None:
        names = [name for name, feature in self._builder.info.features.items() if isinstance(feature, kind)]
        return usual_name if usual_name in names else names[0] if len(names) == 1 else None
