"""A model's converged ODE paths, and a cheap stand-in for the network near them."""

import functools

import numpy as np
import scipy.fft
import scipy.interpolate

from ddpm.diffusion.schedule import Schedule

# A real denoiser passes on more of a disturbance than a Gaussian one. With this factor the stand-in reproduces
# the measured error of DDIM and DPM-Solver++ on the CIFAR-10 model.
RESPONSE = 1.2


class Trajectories:
    """Everything is held as cosine spectra of decorrelated colours, in which images are nearly independent Gaussians.

    The transform is orthonormal, so distances and linear combinations are those of the pixels.
    """

    def __init__(
        self,
        schedule: Schedule,
        times: np.ndarray,
        x: np.ndarray,
        x0: np.ndarray,
        noise: np.ndarray,
        images: np.ndarray,
    ) -> None:
        """`x` and `x0` are [times, B, H, W, C]: the network's input and its prediction on the way to `images`."""
        self.schedule = schedule
        colours = np.atleast_2d(np.cov(images.reshape(-1, images.shape[-1]).T))
        self._colours = np.linalg.eigh(colours)[1].astype(np.float32)
        self.noise, self.images = self.to_spectra(noise), self.to_spectra(images)
        self._power = _ring_mean(self.images.var(axis=0)) + np.float32(1e-8)
        self._log_snr, self._paths = schedule.log_snr[times], (self.to_spectra(x), self.to_spectra(x0))
        self._spline = scipy.interpolate.CubicSpline(self._log_snr, np.eye(len(times)))
        self.at = functools.lru_cache(maxsize=64)(self._at)

    def to_spectra(self, pixels: np.ndarray) -> np.ndarray:
        return scipy.fft.dctn(pixels @ self._colours, axes=(-3, -2), norm="ortho")

    def to_pixels(self, spectra: np.ndarray) -> np.ndarray:
        return scipy.fft.idctn(spectra, axes=(-3, -2), norm="ortho") @ self._colours.T

    def effect(self, t: int) -> np.ndarray:
        """How much a change in each frequency of x_t changes the final image, were the images Gaussian."""
        alpha_bar = np.float32(self.schedule.alpha_bar[t])
        return np.sqrt(self._power / (alpha_bar * self._power + np.float32(self.schedule.sigma[t] ** 2)))

    def stand_in(self, x: np.ndarray, t: int) -> np.ndarray:
        """The x0 on the path, plus a Wiener filter's response to how far x is off it."""
        on_path, x0 = self.at(t)
        return x0 + np.float32(RESPONSE * self.schedule.alpha[t]) * self.effect(t) ** 2 * (x - on_path)

    def _at(self, t: int) -> tuple[np.ndarray, ...]:
        """x and x0 at any timestep."""
        weights = self._spline(np.clip(self.schedule.log_snr[t], *self._log_snr[[0, -1]])).astype(np.float32)
        return tuple(np.tensordot(weights, path, 1) for path in self._paths)


def _ring_mean(power: np.ndarray) -> np.ndarray:
    """A few images give a noisy spectrum; frequencies of one magnitude are pooled."""
    rings = np.rint(np.hypot(*np.indices(power.shape[:2]))).astype(int)
    sizes = np.maximum(np.bincount(rings.ravel()), 1)
    means = [np.bincount(rings.ravel(), plane.ravel()) / sizes for plane in power.transpose(2, 0, 1)]
    return np.stack(means, axis=-1)[rings].astype(np.float32)
