"""StyleGAN's TFRecords, in which the paper read LSUN: `shape` (three int64) and `data` (raw uint8, CHW)."""

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ddpm.data import splits
from ddpm.data.pictures import Target, fit_arrays
from ddpm.data.source import Chunk, Source, damaged
from ddpm.errors import UserError
from ddpm.io import files

RECORD_FILE = re.compile(r"\.tfrecords?(-\d+-of-\d+)?$", re.IGNORECASE)
RESOLUTION = re.compile(r"-r(\d\d)\.tfrecords$")
FEATURES = {"shape": tf.io.FixedLenFeature([3], tf.int64), "data": tf.io.FixedLenFeature([], tf.string)}


class RecordSource(Source):
    def __init__(self, name: str, split: str, paths: list[str], validation: str | None = None) -> None:
        """Files that are also the `validation` set's are left out, unless all are."""
        super().__init__(name, split)
        held_out = {*map(files.real, files.matching(validation) or [validation])} if validation else set()
        if kept := [
            path for path in paths if held_out.isdisjoint(files.real(p) for p in (path, os.path.dirname(path)))
        ]:
            paths, self.left_out = kept, ["the validation files"] * (kept != paths)
        # A file holds many images, so its name counts as a folder's would.
        root = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071
        folders = {path: tuple(RECORD_FILE.sub("", path[len(root) + 1 :]).split("/")) for path in paths}
        chosen, strays, others = splits.select(name, split, folders, paths)
        self.has_splits, self.left_out = others is not None, [*self.left_out, *(others or ()), *map(repr, strays)]
        # StyleGAN writes the same images at every resolution, as NAME-r02 ... NAME-r08: keep the largest.
        self.paths = list({RESOLUTION.sub("", path): path for path in sorted(chosen)}.values())

    def fingerprint(self) -> Any:
        return [(path, files.version(path)) for path in self.paths]

    def read(self, target: Target) -> Iterator[Chunk]:
        records = tf.data.TFRecordDataset(self.paths).batch(32).map(lambda batch: tf.io.parse_example(batch, FEATURES))
        try:
            for batch in records.prefetch(1).as_numpy_iterator():
                # An estimate, as each record also holds a few bytes of framing.
                self.count = self.count or sum(files.version(path)[0] for path in self.paths) // (
                    len(batch["data"][0]) + 64
                )
                pairs = zip(batch["data"], batch["shape"], strict=True)
                images = (np.frombuffer(data, np.uint8).reshape(shape).transpose(1, 2, 0) for data, shape in pairs)
                yield Chunk([fit_arrays(image[None], target)[0] for image in images], own_sizes=batch["shape"][:, 1:])
        except tf.errors.DataLossError:
            raise damaged(self.name, ValueError("a record is corrupt or cut short")) from None
        except (tf.errors.InvalidArgumentError, ValueError):
            raise UserError(
                f"The records in '{self.name}' are not StyleGAN's, with `shape` and raw CHW `data`. For a "
                "tensorflow-datasets set, give its name or the folder with its dataset_info.json."
            ) from None
