"""An evaluation's results as a table, as files and in TensorBoard."""

import dataclasses
import hashlib
import json
import os
from typing import Any

import numpy as np

from ddpm.data.writing import viewable, write_png
from ddpm.io import files
from ddpm.io.summaries import Summaries
from ddpm.system import progress


@dataclasses.dataclass
class Report:
    settings: dict[str, Any]
    """What was measured, and how."""
    step: int | None = None
    weights_digest: str | None = None
    scores: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    pictures: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        return {
            **self.scores,
            "step": self.step,
            **self.settings,
            "weights_digest": self.weights_digest,
            "notes": self.notes,
        }

    def method(self, *leaving_out: str) -> str:
        """A hash of the settings. It is equal for reports that can be compared, even if their data has moved."""
        by_digest = {name for name in self.settings if f"{name}_digest" in self.settings}
        kept = {name: value for name, value in self.settings.items() if name not in {*by_digest, *leaving_out}}
        return hashlib.sha256(json.dumps(kept).encode()).hexdigest()[:8]

    def path(self, folder: str) -> str:
        """Its JSON file. Each choice of settings has a folder of its own, which TensorBoard shows as one curve."""
        label = "-".join(str(self.settings[key]) for key in ("weights", "features", "num") if self.settings[key])
        return os.path.join(folder, f"{label}-{self.method()}", f"step-{self.step or 0:08d}.json")

    def restore(self, folder: str) -> bool:
        """Take over the results of an earlier evaluation of the same weights in the same way, if there is one."""
        path = self.path(folder)
        try:
            results = json.loads(files.read(path)) if files.exists(path) else {}
        except ValueError:
            progress.say(f"{path} is damaged. Measuring again.")
            return False
        if results.get("weights_digest") != self.weights_digest:
            return False
        self.scores = {name: value for name, value in results.items() if name not in self.as_dict()}
        self.notes = results["notes"]
        return True

    def save(self, folder: str) -> None:
        path = self.path(folder)
        numbers = {name: value for name, value in self.scores.items() if isinstance(value, float)}
        pictures = {name: viewable(picture) for name, picture in self.pictures.items()}
        shown: dict[str, Any] = {f"evaluation/{name}": value for name, value in {**numbers, **pictures}.items()}
        Summaries(os.path.dirname(path)).write({self.step or 0: shown})
        for name, picture in self.pictures.items():
            write_png(f"{path.removesuffix('.json')}-{name}.png", picture)
        files.write(path, json.dumps(self.as_dict(), indent=1).encode())
        progress.say(f"Wrote {path}")


def table(results: dict[str, Any]) -> str:
    """Lays out `Report.as_dict` for people to read."""
    lines = []
    for name, value in results.items():
        if name.endswith(("_error", "_digest")) or value is None or isinstance(value, dict | list):
            continue
        text = f"{value:.5g}" if isinstance(value, float) else progress.printable(str(value))
        error = results.get(f"{name}_error")
        lines.append(f"{name:<23} {text}" + (f" +- {error:.2g}" if error else ""))
    return "\n".join(lines + [f"Note: {note}" for note in results["notes"]])


def rate_distortion_plot(curve: dict[str, list[float]]) -> np.ndarray:
    """Figure 5 of the paper, as RGB pixels."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow to import
    from matplotlib.figure import Figure

    t, rate = ("Timestep", curve["t"]), ("Rate (bits/dim)", curve["rate"])
    distortion = "Distortion (RMSE, grey levels)", (127.5 * np.sqrt(curve["x0_mse"])).tolist()
    canvas = FigureCanvasAgg(Figure(figsize=(10, 3.2), layout="constrained"))
    for axes, (x, y) in zip(
        canvas.figure.subplots(1, 3), [(t, distortion), (t, rate), (rate, distortion)], strict=True
    ):
        axes.plot(x[1], y[1], ".", markersize=3)
        axes.set(xlabel=x[0], ylabel=y[0])
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
