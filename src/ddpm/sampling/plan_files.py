"""Calibrated plans as JSON. See docs/formats.md."""

import json
import os
from typing import Any

import numpy as np

from ddpm.errors import UserError, first_line
from ddpm.io import files
from ddpm.model import DiffusionModel
from ddpm.sampling.plan import Plan

FORMAT, VERSION = "ddpm-plan", 2
# The file's keys, and the fields that they hold.
COLUMNS = {"t": "t", "on_x": "x_coefficients", "on_x0": "x0_coefficients", "on_noise": "noise_coefficients"}


def write(path: str, plan: Plan, model: DiffusionModel, report: dict[str, Any]) -> None:
    name = model.origin.name and os.path.basename(model.origin.name)  # a plan is passed on, and a path is private
    made_for = {"name": name, "step": model.origin.step, "digest": model.digest()}
    columns = {key: getattr(plan, field).tolist() for key, field in COLUMNS.items()}
    content = {"format": FORMAT, "version": VERSION, "model": made_for, "report": report, **columns}
    content |= {"guidance": plan.guidance, "tolerance": None if plan.tolerance is None else plan.tolerance.tolist()}
    files.write(path, json.dumps(content).encode())


def read(path: str, model: DiffusionModel) -> Plan:
    try:
        content = json.loads(files.read(path))
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}")
        if content["version"] > VERSION:
            raise UserError(f"'{path}' has format version {content['version']}. Upgrade ddpm.")
        made_for = content["model"]
        if made_for["digest"] != model.digest():
            step = f" at step {made_for['step']}" if made_for["step"] else ""
            raise UserError(
                f"'{path}' is for other weights ({made_for['name']!r}{step}). Run `ddpm calibrate` on these."
            )
        t, a, b, c = (np.array(content[name], int if name == "t" else float) for name in COLUMNS)
        guidance = float(content.get("guidance", 1))
        tolerance = np.array(content["tolerance"], float).reshape(t.shape) if content.get("tolerance") else None
        in_range = t.min() >= 0 and t.max() < model.schedule.timesteps
        if not (in_range and t.shape == a.shape == c.shape == b.shape[:-1] == (len(t),)):
            raise ValueError("its table is malformed")
    except FileNotFoundError:
        raise UserError(f"There is no plan '{path}'. Make one with `ddpm calibrate`.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"'{path}' is not a plan from `ddpm calibrate` ({first_line(error)}). Make it again.") from None
    return Plan("calibrated", t, a, b, c, guidance=guidance, tolerance=tolerance)
