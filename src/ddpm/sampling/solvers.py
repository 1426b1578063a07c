"""The published samplers, each a NumPy function from a schedule and falling timesteps to a `Plan`.

With lambda = log(alpha / sigma), the probability-flow ODE is d(x / sigma) = x0 * d(exp(lambda)). DDIM holds x0
constant over a step; the others extrapolate it from earlier calls. `a`, `b` and `c` are a `Plan`'s coefficients.
"""

import dataclasses
import math

import numpy as np

from ddpm.config.schema import Variance
from ddpm.diffusion.schedule import Schedule
from ddpm.sampling.plan import Plan


def ancestral(schedule: Schedule, times: np.ndarray, variance: Variance) -> Plan:
    """Algorithm 2 of the paper, on any subset of the timesteps."""
    earlier = np.append(times[1:], -1)
    a, b, spread = schedule.posterior(times, earlier)
    learned = variance.startswith("learned")
    if learned:
        # The network gives one timestep's variance; a longer step's grows as the posterior's does.
        spread = spread / np.exp(schedule.small_log_variance[times])
    elif variance == "fixedlarge":
        # Over several timesteps beta would add far more noise than the next call removes.
        spread = np.where((times - earlier == 1) & (times > 0), schedule.betas[times], spread)
    return Plan("ancestral", times, a, b[:, None], np.sqrt(spread), noise_from_model=learned)


def ddim(schedule: Schedule, times: np.ndarray) -> Plan:
    """Song et al. 2021, eq. 12 with no added noise, and with eps written in terms of x and x0."""
    a, b = first_order(schedule, times, np.append(times[1:], -1))
    return Plan("ddim", times, a, b[:, None], np.zeros(len(times)))


def dpm_solver(schedule: Schedule, times: np.ndarray, order: int, stochastic: bool = False) -> Plan:
    """Multistep DPM-Solver++ (Lu et al. 2022), of order 2 or 3, or its second-order SDE form."""
    first = ancestral(schedule, times, "fixedsmall") if stochastic else ddim(schedule, times)
    lambdas, b = schedule.log_snr[times] / 2, np.pad(first.x0_coefficients, [(0, 0), (0, order - 1)])
    for i in range(1, len(times) - 1):
        h, gaps = lambdas[i + 1] - lambdas[i], -np.diff(lambdas[i::-1][:order])
        slopes = -np.diff(np.eye(order)[: len(gaps) + 1], axis=0) * h / gaps[:, None]  # h * dx0/dlambda, newest first
        if len(gaps) == 1 or i == len(times) - 2:
            b[i] += first.x0_coefficients[i] * slopes[0] / 2
        else:
            bend, phi = (slopes[0] - slopes[1]) * h / gaps.sum(), 1 + math.expm1(-h) / h
            b[i] += schedule.alpha[times[i + 1]] * (phi * (slopes[0] + bend * gaps[0] / h) + (0.5 - phi / h) * bend)
    return Plan("dpm_sde" if stochastic else f"dpm{order}", times, first.x_coefficients, b, first.noise_coefficients)


def unipc(schedule: Schedule, times: np.ndarray, order: int) -> Plan:
    """UniPC (Zhao et al. 2023) with B(h) = exp(h) - 1: each call also corrects the step that led to it."""
    first, lambdas = ddim(schedule, times), schedule.log_snr[times] / 2
    b = np.pad(first.x0_coefficients, [(0, 0), (0, order)])
    for i in range(len(times) - 1):
        h, used = lambdas[i + 1] - lambdas[i], min(order, i + 1, len(times) - i)
        ages = np.append(np.arange(1, used), -1)  # in calls before this one; the corrector also has the next
        nodes = (lambdas[i - ages] - lambdas[i]) / h
        # Row k is (x0 at node k - this x0) / node k, on the x0s from the next call back.
        differences = (np.eye(order + 1)[ages + 1] - np.eye(order + 1)[1]) / nodes[:, None]
        predictor, corrector = (
            first.x0_coefficients[i] * _quadrature(nodes[:n], h) @ differences[:n] for n in (used - 1, used)
        )
        b[i, :-1] += predictor[1:]
        b[i + 1] += first.x_coefficients[i + 1] * (corrector - predictor)
    return Plan(f"unipc{order}", times, first.x_coefficients, b, first.noise_coefficients)


def heun(schedule: Schedule, times: np.ndarray) -> Plan:
    """Karras et al. 2022, algorithm 1. Every time but the first is visited twice: to correct, then to step on."""
    first, ratio = ddim(schedule, times), np.exp(-schedule.log_snr[times] / 2)
    count = 2 * len(times) - 1
    a, b = np.ones(count), np.zeros((count, 2))
    a[::2], b[::2, :1] = first.x_coefficients, first.x0_coefficients
    b[1::2] = (schedule.alpha[times[1:]] * (ratio[:-1] / ratio[1:] - 1) / 2)[:, None] * [1, -1]
    return Plan("heun", np.repeat(times, 2)[1:], a, b, np.zeros(count))


def with_skipped_signal(schedule: Schedule, plan: Plan) -> Plan:
    """A plan that starts below T takes pure noise for an x that already holds some image. Its first row adds that.

    Otherwise dark or bright data would drift toward mid-grey.
    """
    _, skipped = first_order(schedule, np.array([schedule.timesteps - 1]), plan.t[:1])
    b = plan.x0_coefficients.copy()
    b[0, 0] += plan.x_coefficients[0] * skipped[0]
    return dataclasses.replace(plan, x0_coefficients=b)


def first_order(schedule: Schedule, t: np.ndarray, to: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    then = schedule.alpha_bar_at(to)
    a = np.sqrt(1 - then) / schedule.sigma[t]
    return a, np.sqrt(then) - a * schedule.alpha[t]


def _quadrature(nodes: np.ndarray, h: float) -> np.ndarray:
    """UniPC's weights: exact where x0 is a polynomial in lambda, but 1/2 for a single node."""
    if len(nodes) < 2:
        return np.full(len(nodes), 0.5)
    moments = [1.0]  # of the step's fraction r, under the weight exp(h * r)
    for power in range(1, len(nodes) + 1):
        moments.append(-1 / math.expm1(-h) - power * moments[-1] / h)
    return np.linalg.solve(np.vander(nodes, increasing=True).T, moments[1:])
