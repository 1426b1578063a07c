"""Which timesteps a sampler visits. Here sigma is the noise level of Karras et al. 2022: our sigma / alpha."""

import numpy as np

from ddpm.config.schema import GridName
from ddpm.diffusion.schedule import Schedule

# Where the paper's schedule ends. A cosine schedule goes on to 20,000, where an eps network's x0 is all error
# and a step in log SNR is too long to extrapolate from.
MAX_SIGMA = 160.0


def sound_levels(schedule: Schedule) -> int:
    """How many timesteps lie within `MAX_SIGMA`."""
    return int(np.sum(-schedule.log_snr / 2 <= np.log(MAX_SIGMA)))


def make_grid(name: GridName, schedule: Schedule, count: int, from_the_top: bool = False) -> np.ndarray:
    """`count` different timesteps, falling. None is above `MAX_SIGMA`, unless `from_the_top` or there is no room."""
    log_sigmas = -schedule.log_snr / 2
    levels = len(log_sigmas) if from_the_top else max(count, sound_levels(schedule))
    high, low = log_sigmas[levels - 1], log_sigmas[0]
    if name == "uniform":
        return np.round(np.arange(count, 0, -1) * levels / count).astype(np.int32) - 1
    if name == "logsnr":
        wanted = np.linspace(high, low, count)
    elif name == "karras":
        wanted = 7 * np.log(np.linspace(np.exp(high / 7), np.exp(low / 7), count))
    else:
        wanted = _logistic_quantiles(high, low, count)
    return _distinct(np.rint(np.interp(wanted, log_sigmas, np.arange(len(log_sigmas)))).astype(np.int32), levels)


def _logistic_quantiles(high: float, low: float, count: int) -> np.ndarray:
    """The midpoints of equally likely parts of a skewed logistic distribution of log sigma.

    Its three constants were fitted to the sampling error of a CIFAR-10 and a Fashion-MNIST model.
    """
    shares = np.linspace(1 - 1e-4, 1e-4, 4000)
    quantiles = 0.7 - 2.5 * np.log(shares) + 1.3 * np.log1p(-shares)
    first, last = np.interp([high, low], quantiles, shares)
    return np.interp(first + (last - first) * (np.arange(count) + 0.5) / count, shares[::-1], quantiles[::-1])


def _distinct(times: np.ndarray, levels: int) -> np.ndarray:
    """Push apart the times that rounded to the same step."""
    below = np.arange(len(times), dtype=np.int32)[::-1]
    slack = np.maximum.accumulate((times - below)[::-1])[::-1]
    return np.clip(slack, 0, levels - len(times)) + below
