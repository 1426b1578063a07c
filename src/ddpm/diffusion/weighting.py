"""How much each timestep counts in training: by how often it is drawn, and by a factor on its loss."""

import numpy as np
import scipy.special

from ddpm.diffusion.parameterisation import Parameterisation
from ddpm.diffusion.schedule import Schedule


def timestep_probabilities(schedule: Schedule, log_sigma: tuple[float, float] | None) -> np.ndarray:
    """Uniform, or for each t the chance that a normal log(noise / signal) falls nearest to it (Karras et al. 2022)."""
    if log_sigma is None:
        return np.full(schedule.timesteps, 1 / schedule.timesteps)
    mean, deviation = log_sigma
    borders = -(schedule.log_snr[1:] + schedule.log_snr[:-1]) / 4
    return np.diff(scipy.special.ndtr((borders - mean) / deviation), prepend=0, append=1)


def min_snr_weights(schedule: Schedule, parameterisation: Parameterisation, gamma: float | None) -> np.ndarray:
    """The factor that makes the output's squared error min(SNR, gamma) times that of x0 (Hang et al. 2023)."""
    if gamma is None:
        return np.ones(schedule.timesteps)
    return np.minimum(np.exp(schedule.log_snr), gamma) * parameterisation.x0_from_output**2
