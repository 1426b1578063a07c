"""Noise schedules, as float64 tables. Equation numbers are those of Ho et al. 2020; t counts from 0."""

import numpy as np

from ddpm.config import DiffusionConfig

PAPER_TIMESTEPS = 1000
PAPER_BETA_RANGE = (1e-4, 0.02)
# A beta of 1 leaves no signal to divide by when recovering x0.
MAX_BETA = 0.999


def make_betas(config: DiffusionConfig) -> np.ndarray:
    count = config.timesteps
    if config.schedule == "jsd":
        return 1 / np.arange(count, 0, -1)
    if config.schedule == "cosine":  # Nichol and Dhariwal 2021, eq. 17
        alpha_bar = np.cos((np.linspace(0, 1, count + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        return 1 - alpha_bar[1:] / alpha_bar[:-1]
    if config.beta_range:
        return _ramp(config.schedule, *config.beta_range, count)
    # The paper's betas with a smaller T would leave signal at the end, so T levels share out its total noise.
    betas = _ramp(config.schedule, *PAPER_BETA_RANGE, PAPER_TIMESTEPS)
    log_alpha_bar = np.concatenate([[0], np.cumsum(np.log1p(-betas))])
    levels = np.interp(np.linspace(0, PAPER_TIMESTEPS, count + 1), np.arange(PAPER_TIMESTEPS + 1), log_alpha_bar)
    return -np.expm1(np.diff(levels))


def _ramp(name: str, first: float, last: float, count: int) -> np.ndarray:
    if name == "quad":
        return np.linspace(first**0.5, last**0.5, count) ** 2
    rising = int(count * {"linear": 1, "warmup10": 0.1, "warmup50": 0.5, "const": 0}[name])
    return np.concatenate([np.linspace(first, last, rising), np.full(count - rising, last)])


def _without_last_signal(betas: np.ndarray) -> np.ndarray:
    """Lin et al. 2024, algorithm 1."""
    signal = np.sqrt(np.cumprod(1 - betas))
    alpha_bar = np.append(1, (signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])) ** 2
    return 1 - alpha_bar[1:] / alpha_bar[:-1]


class Schedule:
    """x_t = alpha[t] * x0 + sigma[t] * eps (eq. 4), and the posterior q(x_{t-1} | x_t, x0) (eq. 7).

    `alpha` and `sigma` are as in Kingma et al. 2021: `alpha` is the square root of the paper's alpha-bar. What Karras
    et al. 2022 call sigma, the noise level, is `sigma / alpha`.
    """

    def __init__(self, config: DiffusionConfig, last: int | None = None) -> None:
        """With `last`, the schedule ends at that timestep."""
        self.timesteps = config.timesteps if last is None else last + 1
        self.betas = np.minimum(make_betas(config), MAX_BETA)
        if config.zero_terminal_snr:
            self.betas = np.minimum(_without_last_signal(self.betas), MAX_BETA)
        self.betas = self.betas[: self.timesteps]
        self.alpha_bar = np.cumprod(1 - self.betas)
        self.alpha = np.sqrt(self.alpha_bar)
        self.sigma = np.sqrt(1 - self.alpha_bar)
        self.log_snr = 2 * np.log(self.alpha / self.sigma)
        t = np.arange(self.timesteps)
        self.posterior_x, self.posterior_x0, variance = self.posterior(t, t - 1)
        # The posterior has no variance at t = 0; the authors borrow that of t = 1.
        self.small_log_variance = np.log(np.append(variance[1], variance[1:]))
        self.large_log_variance = np.log(np.append(variance[1], self.betas[1:]))

    def alpha_bar_at(self, t: np.ndarray) -> np.ndarray:
        """Also for t = -1, the clean image."""
        return np.append(1.0, self.alpha_bar)[t + 1]

    def posterior(self, t: np.ndarray, earlier: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """q(x_earlier | x_t, x0): its mean's weights on x_t and on x0, and its variance."""
        now, then = self.alpha_bar_at(t), self.alpha_bar_at(earlier)
        beta = 1 - now / then
        return (
            np.sqrt(1 - beta) * (1 - then) / (1 - now),
            np.sqrt(then) * beta / (1 - now),
            beta * (1 - then) / (1 - now),
        )
