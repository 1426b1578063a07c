"""The plans that start from a real image or keep part of one."""

import dataclasses

import numpy as np

from ddpm.diffusion.schedule import Schedule
from ddpm.sampling import solvers
from ddpm.sampling.grids import make_grid
from ddpm.sampling.plan import Plan


def repainting(schedule: Schedule, steps: int, visits: int, guidance: float = 1) -> Plan:
    """Ancestral steps, each undone and taken again until it was taken `visits` times (Lugmayr et al. 2022).

    One step fits the painted pixels to the known ones only a little; the repeats let the two agree.
    """
    times = make_grid("uniform", schedule, steps, from_the_top=True)
    t, earlier = np.repeat(times[:-1], visits), np.repeat(times[1:], visits)
    t, earlier = np.append(t, times[-1]), np.append(earlier, -1)
    a, b, variance = schedule.posterior(t, earlier)
    # The share of the signal's power that is kept on the way back up to the next row's time: all, if that is `earlier`.
    kept = schedule.alpha_bar_at(np.append(t[1:], -1)) / schedule.alpha_bar_at(earlier)
    scale = np.sqrt(kept)
    return Plan(
        "repainting",
        t,
        scale * a,
        (scale * b)[:, None],
        np.sqrt(kept * variance + 1 - kept),
        clip=True,
        guidance=guidance,
    )


def inversion(schedule: Schedule, steps: int, guidance: float = 1) -> Plan:
    """The probability-flow ODE upward, from an image taken as x at t = 0 to the starting noise that leads to it."""
    times = make_grid("logsnr", schedule, steps)[::-1]
    plan = solvers.unipc(schedule, times, 3)
    # A solver's last row goes to the image. This one goes on to T.
    to_the_top = solvers.first_order(schedule, times[-1:], np.array([schedule.timesteps - 1]))
    plan.x_coefficients[-1:], plan.x0_coefficients[-1] = to_the_top[0], 0
    plan.x0_coefficients[-1:, 0] = to_the_top[1]
    return dataclasses.replace(plan, name="inversion", guidance=guidance)


def slerp(first: np.ndarray, second: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Along the arc between two noises. A straight line would pass through noise that is too weak."""
    cosine = np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second))
    turn = np.arccos(np.clip(cosine, -1, 1)) / np.pi
    weights = [share * np.sinc(share * turn) / np.sinc(turn) for share in (1 - shares, shares)]
    return (np.multiply.outer(weights[0], first) + np.multiply.outer(weights[1], second)).astype(np.float32)
