"""Fitting a sampler's table to one model, from the model's own converged trajectories."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ddpm.io import outputs
from ddpm.model import DiffusionModel
from ddpm.sampling import plan_files
from ddpm.sampling.adams import adams
from ddpm.sampling.choosing import kept_in_range, make_plan
from ddpm.sampling.executor import Job, noise, solve
from ddpm.sampling.grids import make_grid
from ddpm.sampling.plan import Plan
from ddpm.sampling.requests import conditions_for
from ddpm.sampling.trajectories import Trajectories
from ddpm.system import distribute, progress, randomness

TEACHER_CALLS = 48
# Large images each hold more evidence, and cost more.
FITTING_VALUES, FEWEST_NOISES, MOST_NOISES = 48 * 32 * 32 * 3, 8, 48
# Network calls a noise that the search for better times may spend.
SEARCH_CALLS = 130

Denoise = Callable[[np.ndarray, int], np.ndarray]


def sampling_error(images: np.ndarray, converged: np.ndarray) -> float:
    """The RMS difference in grey levels, averaged over images."""
    difference = np.clip(images, -1, 1) - np.clip(converged, -1, 1)
    return float(127.5 * np.sqrt(np.square(difference).mean(axis=(1, 2, 3))).mean())


def calibrate(
    model: DiffusionModel, steps: int, seed: int, guidance: float | None = None
) -> tuple[Plan, dict[str, Any]]:
    """The plan, and its error beside the default sampler's on noises that took no part in the fit."""
    shape, schedule = model.codec.shape, model.schedule
    count = int(np.clip(FITTING_VALUES // math.prod(shape), FEWEST_NOISES, MOST_NOISES))
    noises = noise(randomness.Purpose.CALIBRATION, seed, 0, np.arange(count + count * 2 // 3), shape)
    fitting, held_out = np.split(noises.numpy(), [count])
    default = make_plan(model, "adams", steps, "logistic", guidance)
    times = make_grid("logistic", schedule, min(max(TEACHER_CALLS, 3 * steps), schedule.timesteps))
    teacher = adams(schedule, times)

    def guided(plan: Plan) -> Plan:
        return kept_in_range(model, dataclasses.replace(plan, guidance=default.guidance))

    def run(plan: Plan, x: np.ndarray, same_weights: bool = True) -> np.ndarray:
        return solve(model, Job(guided(plan), len(x), seed, conditions_for(model), x), same_weights)

    def denoise(x: np.ndarray, t: int) -> np.ndarray:
        bar.update()
        return run(Plan("x0", np.array([t]), np.zeros(1), np.ones((1, 1)), np.zeros(1)), x)

    converged = run(teacher, held_out, same_weights=False)
    with progress.bar("Calibrating", len(teacher) + SEARCH_CALLS, "call", leave=False) as bar:
        paths = _record(model, teacher, denoise, fitting)
        rough = _search_times(Fitter(paths, paths.stand_in), [default.t], (0.4, 0.4, 0.2, 0.2, 0.1))
        fitter = Fitter(paths, lambda x, t: paths.to_spectra(denoise(paths.to_pixels(x), t)), SEARCH_CALLS)
        plan, _ = fitter.fit(_search_times(fitter, [default.t, rough], (0.2, 0.2, 0.1, 0.1, 0.05)))
    errors = {
        name: sampling_error(run(p, held_out), converged) for name, p in (("error", plan), ("default_error", default))
    }
    return guided(plan), {"steps": len(plan), **errors, "held_out_noises": len(held_out), "t": plan.t.tolist()}


def _record(model: DiffusionModel, plan: Plan, denoise: Denoise, noise: np.ndarray) -> Trajectories:
    xs, x0s = [noise], []
    for t, a, b in zip(plan.t, plan.x_coefficients, plan.x0_coefficients, strict=True):
        x0s.append(denoise(xs[-1], t))
        xs.append(float(a) * xs[-1] + sum(float(weight) * x0 for weight, x0 in zip(b, x0s[::-1], strict=False)))
    return Trajectories(model.schedule, plan.t, np.stack(xs[:-1]), np.stack(x0s), noise, xs[-1])


class Fitter:
    """Fits tables for given times. Where they begin like recent ones, those calls are not made again."""

    def __init__(self, paths: Trajectories, denoise: Denoise, budget: float = math.inf) -> None:
        self.paths, self.denoise, self.calls_left = paths, denoise, budget
        self._recent: dict[tuple[int, ...], np.ndarray] = {}

    def fit(self, times: np.ndarray) -> tuple[Plan, float]:
        """Fits each row as the least-squares mix of x and all earlier x0 that lands on the converged paths.

        Returns the plan and its error. Each row is fitted to where the earlier rows really led, so it also undoes
        their mistakes. Each frequency counts by its effect on the final image.
        """
        paths, count, steps = self.paths, len(times), times.tolist()
        terms = np.empty((count + 1, *paths.noise.shape), np.float32)  # x, then the x0 of each call
        terms[0], table = paths.noise, np.zeros((count, count + 1))
        for i in range(count):
            terms[i + 1] = self._call(terms[0], tuple(steps[: i + 1]), keep=3 * count)
            target, effect = (
                (paths.at(steps[i + 1])[0], paths.effect(steps[i + 1])) if i + 1 < count else (paths.images, 1)
            )
            weighted = (terms[: i + 2] * effect).reshape(i + 2, -1).astype(np.float64)
            mix = np.linalg.lstsq(weighted @ weighted.T, weighted @ (target * effect).ravel(), rcond=1e-12)[0]
            terms[0] = np.tensordot(mix.astype(np.float32), terms[: i + 2], 1)
            table[i, : i + 2] = [mix[0], *mix[:0:-1]]
        error = np.sqrt(np.square(terms[0] - paths.images).mean(axis=(1, 2, 3))).mean()
        return Plan("calibrated", times, table[:, 0], table[:, 1:], np.zeros(count)), float(error)

    def _call(self, x: np.ndarray, times_so_far: tuple[int, ...], keep: int) -> np.ndarray:
        x0 = self._recent.pop(times_so_far, None)
        if x0 is None:
            x0, self.calls_left = self.denoise(x, times_so_far[-1]), self.calls_left - 1
        self._recent = dict([*self._recent.items(), (times_so_far, x0)][-keep:])
        return x0


def _search_times(fitter: Fitter, starts: list[np.ndarray], reaches: tuple[float, ...]) -> np.ndarray:
    """From the best start, move one time at a time part of the way to a neighbour, the cheap late ones first."""
    best, times = min(((fitter.fit(start)[1], start) for start in starts), key=lambda pair: pair[0])
    highest = make_grid("uniform", fitter.paths.schedule, len(times))[0]
    for reach, i in itertools.product(reaches, reversed(range(len(times)))):
        for neighbour in np.array([highest + 1, *times, -1])[[i, i + 2]]:
            moved = times.copy()
            moved[i] += int(reach * (neighbour - times[i]))
            if fitter.calls_left > 0 and moved[i] != times[i] and (error := fitter.fit(moved)[1]) < best:
                times, best = moved, error
                break
    return times


def save(
    model: DiffusionModel, path: str, steps: int, seed: int, guidance: float | None, overwrite: bool
) -> dict[str, Any]:
    chief = distribute.is_chief(model.distribute_strategy)
    with outputs.claimed(path, overwrite, model.sources(), writes=chief):
        plan, report = calibrate(model, steps, seed, guidance)
        if chief:
            plan_files.write(path, plan, model, report)
    return report
