"""The default sampler: an Adams predictor-corrector for the probability-flow ODE.

x / sigma is the starting noise plus the integral of x0 over alpha / sigma. Unlike UniPC, this takes x0 to be a
polynomial in s / (s + 12), where s = sigma / alpha. That stays finite at both ends of the path, so the first call can
come well after t = T and the last well before t = 0, and no call is spent where x0 hardly changes.
"""

import functools

import numpy as np

from ddpm.diffusion.schedule import Schedule
from ddpm.sampling.plan import Plan

SIGMA_SCALE = 12.0
# How many calls each polynomial passes through: ahead of the newest call, between calls, and on to the image.
PREDICTOR, CORRECTOR, FINAL = 3, 4, 2


def adams(schedule: Schedule, times: np.ndarray) -> Plan:
    count = len(times)
    edges = schedule.log_snr[np.append(schedule.timesteps - 1, times)] / 2  # interval j ends at call j
    abscissas, weights = np.polynomial.legendre.leggauss(12)

    def basis(calls: range, lambdas: np.ndarray) -> np.ndarray:
        """[points, calls]: the weights on those calls' x0 that give the polynomial's value at each lambda."""
        nodes, points = (1 / (1 + SIGMA_SCALE * np.exp(at)) for at in (edges[1:][calls], lambdas))
        others = [np.delete(nodes, k) for k in range(len(nodes))]
        return np.stack(
            [np.prod((points[:, None] - o) / (n - o), axis=1) for n, o in zip(nodes, others, strict=True)], 1
        )

    @functools.cache
    def integral(interval: int, calls: range) -> np.ndarray:
        start, end = edges[interval : interval + 2]
        lambdas = start + (end - start) * (abscissas + 1) / 2
        measure = weights * np.exp(lambdas)
        return (np.exp(end) - np.exp(start)) * (measure / measure.sum()) @ basis(calls, lambdas)

    def stencil(interval: int, made: int) -> range:
        """The calls to integrate an interval from, once `made` have been made: as central as they can be."""
        if interval >= made:
            return range(max(0, made - PREDICTOR), made)
        first = max(0, min(interval - CORRECTOR // 2, made - CORRECTOR))
        return range(first, min(made, first + CORRECTOR))

    a, b = np.zeros(count), np.zeros((count, CORRECTOR + 1))
    for i in range(count - 1):
        # Add the next interval, and replace the recent ones' estimates by those that call i makes possible.
        changes = [(j, i + 1, 1) for j in range(max(0, i - CORRECTOR), i + 2)]
        changes += [(j, i, -1) for j in range(max(0, i - CORRECTOR), i + 1) if i]
        for interval, made, sign in changes:
            calls = stencil(interval, made)
            if interval > i or not i or stencil(interval, i) != stencil(interval, i + 1):
                b[i, i - np.array(calls)] += sign * schedule.sigma[times[i + 1]] * integral(interval, calls)
        a[i] = schedule.sigma[times[i + 1]] / schedule.sigma[times[i]]
    last = range(max(0, count - FINAL), count)
    b[-1, : len(last)] = basis(last, schedule.log_snr[:1] / 2)[0, ::-1]
    return Plan("adams", times, a, b, np.zeros(count))
