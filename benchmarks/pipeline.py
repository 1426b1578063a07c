"""How fast the data pipeline feeds images, and its peak memory as a set grows tenfold.

    bin/python benchmarks/pipeline.py

Each set is a folder of JPEGs, a quarter larger than the training size. It needs 4 GB of temporary disk.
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

# (image side, images, batch size)
CASES = [(32, 5_000, 128), (32, 50_000, 128), (256, 1_000, 64), (256, 10_000, 64)]
BATCHES = 500


def measure(folder: str, side: int, batch_size: int) -> list[float]:
    ddpm.strategy()
    from ddpm.data.pipeline import training_batches

    marks = [time.perf_counter()]
    for _ in ("decodes", "finds the cache"):
        images = ddpm.prepare(folder, image_size=side)
        marks.append(time.perf_counter())
    for _ in training_batches(images, batch_size, seed=0, first_step=500_000).take(BATCHES):
        pass
    rate = BATCHES * batch_size / (time.perf_counter() - marks[-1])
    return [*np.diff(marks), rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]


def main() -> None:
    print(describe_machine("tensorflow", "pillow"))
    print("| Size | Images | First opening, s | Later openings, s | Images/s | Peak memory, MB |\n" + "|---" * 6 + "|")
    for side, count, batch_size in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["DDPM_CACHE"] = scratch
            write_photos(Path(scratch, "photos"), count, side * 5 // 4)
            first, later, rate, memory = in_new_process(__file__, Path(scratch, "photos"), side, batch_size)
        print(f"| {side} px | {count:,} | {first:.1f} | {later:.2f} | {rate:,.0f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
    else:
        main()
