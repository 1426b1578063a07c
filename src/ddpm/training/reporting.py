"""What a run writes for people to look at: scalars, in TensorBoard and a CSV file, and grids of samples."""

import collections
import csv
import io
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ddpm.data.writing import grid, viewable, write_png
from ddpm.errors import first_line
from ddpm.io import files
from ddpm.io.background import Background
from ddpm.io.summaries import Summaries
from ddpm.model import DiffusionModel
from ddpm.sampling.executor import draw
from ddpm.sampling.requests import make_job
from ddpm.system import progress

PREVIEW_STEPS = 12
SCALARS = "scalars.csv"


def preview(model: DiffusionModel) -> np.ndarray:
    """The same noises each time, with a quick sampler whatever the model's own is."""
    sampler: dict[str, Any] = {
        "sampler": "adams",
        "steps": min(PREVIEW_STEPS, model.schedule.timesteps),
        "grid": "logistic",
    }
    return draw(model, make_job(model, model.config.train.sample_count, model.config.seed, **sampler))


def samples_path(workdir: str, step: int) -> str:
    return os.path.join(workdir, "samples", f"step-{step:08d}.png")


def write_samples(workdir: str, step: int, images: np.ndarray) -> None:
    # An event file of its own, because an object store uploads a whole file again at every flush.
    Summaries(os.path.join(workdir, "samples")).write({step: {"samples": viewable(grid(images))}})
    write_png(samples_path(workdir, step), grid(images))


class Scalars:
    def __init__(self, workdir: str, first_step: int, background: Background) -> None:
        """The file's rows after `first_step` are dropped, as a resumed run takes those steps again."""
        self._summaries, self._path = Summaries(workdir), os.path.join(workdir, SCALARS)
        self._columns: list[str] = []
        self._background, self._unwritten = background, collections.deque[tuple[int, Mapping[str, float]]]()
        if files.exists(self._path):
            self._rewrite([row for row in self._rows() if int(row["step"]) <= first_step])

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Rows that come while the last are still waiting join those, so that a slow store never falls behind."""
        self._unwritten.append((step, values))
        if len(self._unwritten) == 1:
            self._background.submit(self._flush)

    def _flush(self) -> None:
        by_step: dict[int, Mapping[str, float]] = {}
        while self._unwritten:
            by_step.update([self._unwritten.popleft()])
        if not by_step:
            return
        self._summaries.write(by_step)
        rows = [{"step": step, **values} for step, values in by_step.items()]
        try:
            if all(row.keys() <= set(self._columns) for row in rows):
                with files.opened(self._path, "ab") as file:
                    file.write(self._text(rows))
            else:
                self._rewrite([*self._rows(), *rows])
        except OSError as error:
            self._columns = []  # so that half a line is dropped next time
            progress.say(f"Step {max(by_step):,} was not written to {SCALARS}: {first_line(error)}.")

    def _rows(self) -> list[dict[str, Any]]:
        text = files.read(self._path).decode("utf-8-sig", "replace") if files.exists(self._path) else ""
        rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))  # a kill may have cut the last line short
        return [row for row in rows if (row.get("step") or "").isdecimal()]

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
        files.write(self._path, self._text([dict(zip(self._columns, self._columns, strict=True)), *rows]))

    def _text(self, rows: Iterable[Mapping[str, Any]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()
