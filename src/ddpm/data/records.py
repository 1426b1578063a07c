"""StyleGAN's TFRecords, in which the paper read LSUN: `shape` (three int64) and `data` (raw uint8, CHW)."""

import functools
import io
import re
import struct
from collections.abc import Iterator, Sequence
from typing import IO, Any

import google_crc32c
import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from ddpm.data.fitting import from_array
from ddpm.data.shards import choose_shards, examples_in_a_block
from ddpm.data.source import Blocks, Chunk, Encoded, Source, array_chunk, damaged
from ddpm.data.targets import Picture, Target, Unreadable
from ddpm.data.values import Survey
from ddpm.errors import UserError
from ddpm.io import files

# A record is its length and that one's checksum, then its content and that one's checksum.
HEADER, FOOTER = struct.Struct("<QI"), struct.Struct("<I")
RECORD_FILE = re.compile(r"\.tfrecords?(-\d+-of-\d+)?$", re.IGNORECASE)
RESOLUTION = re.compile(r"-r(\d\d)\.tfrecords$")
FEATURES = {"shape": tf.io.FixedLenFeature([3], tf.int64), "data": tf.io.FixedLenFeature([], tf.string)}


class RecordSource(Source):
    def __init__(self, name: str, split: str, paths: Sequence[str], validation: str | None = None) -> None:
        super().__init__(name, split)
        chosen = choose_shards(self, paths, validation)
        # StyleGAN writes the same images at every resolution, as NAME-r02 ... NAME-r08: keep the largest.
        self.paths = list({RESOLUTION.sub("", path): path for path in chosen}.values())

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
                chunks = [array_chunk(self.name, image[None], target) for image in images]
                survey = sum((chunk.survey for chunk in chunks), Survey())
                yield Chunk([chunk.images[0] for chunk in chunks], own_sizes=batch["shape"][:, 1:], survey=survey)
        except tf.errors.DataLossError:
            raise damaged(self.name, ValueError("a record is corrupt or cut short")) from None
        except (tf.errors.InvalidArgumentError, ValueError):
            raise UserError(
                f"The records in '{self.name}' are not StyleGAN's, with `shape` and raw CHW `data`. For a "
                "tensorflow-datasets set, give its name or the folder with its dataset_info.json."
            ) from None

    def blocks(self) -> Blocks | None:
        """Records of one size can be found by arithmetic, with no pass over the files."""
        sizes = [files.version(path)[0] for path in self.paths]
        if min(sizes) < HEADER.size:
            return None
        head = files.read_part(self.paths[0], 0, HEADER.size)
        each = HEADER.size + HEADER.unpack(head)[0] + FOOTER.size
        if any(size % each for size in sizes):
            return None
        most = examples_in_a_block(self.paths[0], each)
        starts = [np.arange(0, size // each, most) for size in sizes]
        shards = np.repeat(np.arange(len(sizes)), list(map(len, starts)))
        firsts = np.concatenate(starts)
        counts = np.minimum(most, np.array(sizes)[shards] // each - firsts)

        def read(at: int) -> list[Encoded]:
            path, first = self.paths[shards[at]], int(firsts[at])
            content = files.read_part(path, first * each, int(counts[at]) * each)
            records = (content[start : start + each] for start in range(0, len(content), each))
            return [
                Encoded(f"{path}, record {number}", functools.partial(io.BytesIO, record), decode=_decode_record)
                for number, record in enumerate(records, first)
            ]

        return Blocks(counts, sum(sizes), read)


def _decode_record(name: str, file: IO[bytes], target: Target) -> list[Picture]:
    record = file.read()
    content, checksum = record[HEADER.size : -FOOTER.size], FOOTER.unpack(record[-FOOTER.size :])[0]
    crc = google_crc32c.value(content)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 != checksum:  # the format stores it rotated and shifted
        raise Unreadable("it fails its checksum")
    try:
        fields = tf.train.Example.FromString(content).features.feature
        pixels = np.frombuffer(fields["data"].bytes_list.value[0], np.uint8).reshape(fields["shape"].int64_list.value)
        return [from_array(pixels.transpose(1, 2, 0), target)]
    except (DecodeError, IndexError, ValueError):
        raise Unreadable("it is not a StyleGAN record, with `shape` and raw CHW `data`") from None
