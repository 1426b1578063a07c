"""A sampler as a table."""

import dataclasses
import hashlib
import json

import numpy as np

from ddpm.diffusion.schedule import Schedule

# The errors in x0 and in the predicted noise that a trained network stays within. The noise level magnifies the second.
X0_TOLERANCE, EPS_TOLERANCE = 0.02, 0.003


@dataclasses.dataclass(frozen=True)
class Plan:
    """Row i calls the denoiser at `t[i]`, then sets

        x <- a[i] * x + sum over k of b[i, k] * (the x0 predicted k calls ago) + c[i] * noise,

    where a, b and c are the three arrays of coefficients. After the last row, x is the image.
    """

    name: str
    t: np.ndarray
    x_coefficients: np.ndarray
    x0_coefficients: np.ndarray
    noise_coefficients: np.ndarray
    clip: bool = False
    """Clip each predicted x0 to [-1, 1]. No row uses the predicted noise, so nothing is left inconsistent."""
    noise_from_model: bool = False
    """Multiply the noise by the standard deviation that the denoiser gives for each pixel."""
    guidance: float = 1.0
    """The classifier-free guidance of every call."""
    tolerance: np.ndarray | None = None
    """For each row, how far an x0 may lie outside [-1, 1], as an RMS over its pixels, before it is clipped."""

    def __len__(self) -> int:
        return len(self.t)

    def clipping_outliers(self, schedule: Schedule) -> "Plan":
        """This plan, but clipping the predictions that are far out of range.

        A briefly trained network's x0 can lie many times out of range, and the path then ends in burnt-out pixels. A
        good network's strays a little too, the more the higher the noise, and clipping that would cost accuracy.
        """
        noise_level = schedule.sigma[self.t] / schedule.alpha[self.t]
        return dataclasses.replace(self, tolerance=X0_TOLERANCE + EPS_TOLERANCE * noise_level)

    def digest(self) -> str:
        """A hash of the coefficients. It leaves out the guidance scale."""
        table = (
            self.name,
            self.t,
            self.x_coefficients,
            self.x0_coefficients,
            self.noise_coefficients,
            self.clip,
            self.noise_from_model,
        )
        fields = [np.asarray(value).tolist() for value in (*table, self.tolerance) if value is not None]
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()
