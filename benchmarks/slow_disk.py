"""What a file system that takes two seconds a write costs the quickstart: bin/python benchmarks/slow_disk.py"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from measuring import describe_machine, in_new_process

import ddpm

WRITE_SECS = 2


def train(delay: float) -> dict[str, float]:
    """The seconds up to the last step, the part of those that was spent outside the steps, and the seconds after it."""
    ddpm.strategy()
    from ddpm.io import files, summaries
    from ddpm.training.trainer import Trainer

    workdir, times, advance = tempfile.TemporaryDirectory(), {"steps": 0.0}, Trainer._advance

    def slowed(function: Callable, writes: Callable[..., bool]) -> Callable:
        def call(*arguments: Any) -> Any:
            time.sleep(delay * writes(*arguments))
            return function(*arguments)

        return call

    def timed(*arguments: Any) -> float:
        times["steps"] += (secs := advance(*arguments))
        times["last"] = time.monotonic()
        return secs

    files.writing = slowed(files.writing, lambda path, *_: path.startswith(workdir.name))
    files.opened = slowed(files.opened, lambda _, mode="rb": mode != "rb")
    summaries.Summaries.write, Trainer._advance = slowed(summaries.Summaries.write, lambda *_: True), timed
    started = time.monotonic()
    ddpm.train("quickstart", workdir.name)
    training = times["last"] - started
    return {"training": training, "outside": training - times["steps"], "after": time.monotonic() - times["last"]}


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(train(float(sys.argv[1]))))
    else:
        print(describe_machine("tensorflow"))
        print("| Seconds a write | To the last step, s | Of that, outside the steps | After it |\n|---|---|---|---|")
        for secs in (0, WRITE_SECS):
            print(f"| {secs} | " + " | ".join(f"{value:.1f}" for value in in_new_process(__file__, secs).values()), "|")
