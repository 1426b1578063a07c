"""How fast shards that don't fit in the cache, and patches of large images, reach training.

    bin/python benchmarks/large_sets.py

The cache is held to 0.2 GB, and the shards hold ten and then a hundred times that in 256 px images. It needs 20 GB of
temporary disk. A `file://` URL takes the path that a bucket does, without its delays.
"""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import describe_machine, in_new_process, write_photos

import ddpm

BATCH, BATCHES, SIDE, IN_A_SHARD = 64, 200, 256, 1000


def write_shards(folder: Path, count: int) -> None:
    ddpm.strategy()
    import tensorflow as tf

    folder.mkdir(exist_ok=True)
    example, random = tf.train.Example(), np.random.default_rng(0)
    example.features.feature["shape"].int64_list.value.extend([3, SIDE, SIDE])
    for path in (folder / f"{number:03}.tfrecords" for number in range(len(list(folder.iterdir())), count)):
        with tf.io.TFRecordWriter(str(path)) as writer:
            for _ in range(IN_A_SHARD):
                example.features.feature["data"].bytes_list.value[:] = [random.bytes(3 * SIDE * SIDE)]
                writer.write(example.SerializeToString())
    os.sync()


def measure(source: str, crop: bool) -> list[float]:
    started = time.perf_counter()
    ddpm.strategy()
    from ddpm.data.opening import training_images
    from ddpm.data.pipeline import training_batches

    images = training_images(ddpm.load_config({"data": {"source": source, "image_size": SIDE, "crop": crop}}).data)
    batches = iter(training_batches(images, BATCH, seed=0, first_step=500_000))
    next(batches)
    first = time.perf_counter()
    for _ in range(BATCHES):
        next(batches)
    rate = BATCHES * BATCH / (time.perf_counter() - first)
    cached = sum(path.stat().st_size for path in Path(os.environ["DDPM_CACHE"]).rglob("*")) / 1e6
    return [first - started, rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, cached]


def main(scratch: Path) -> None:
    os.environ |= {"DDPM_CACHE": str(scratch / "cache"), "DDPM_CACHE_GB": "0.2"}
    print(describe_machine("tensorflow", "pillow"))
    print("| Set | To the first batch, s | Images/s | Peak memory, MB | Cache, MB |\n" + "|---" * 5 + "|")

    def row(name: str, *arguments: object) -> None:
        first, rate, memory, cached = in_new_process(__file__, *arguments)
        print(f"| {name} | {first:.1f} | {rate:,.0f} | {memory:,.0f} | {cached:,.0f} |", flush=True)

    for count in (10, 100):
        in_new_process(__file__, "write", scratch / "shards", count)
        for kind, prefix in (("on disk", ""), ("at a URL", "file://")):
            row(f"{count * IN_A_SHARD:,} TFRecords {kind}", "resize", f"{prefix}{scratch}/shards")
    write_photos(scratch / "photos", 100, 2048)
    row("Patches of 100 JPEGs of 2,048 px", "crop", scratch / "photos")


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:
        print(json.dumps(write_shards(Path(sys.argv[2]), int(sys.argv[3]))))
    elif sys.argv[1:]:
        print(json.dumps(measure(sys.argv[2], sys.argv[1] == "crop")))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
