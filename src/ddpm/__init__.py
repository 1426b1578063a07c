"""Train, sample and evaluate denoising diffusion models. TensorFlow loads on the first call that needs it."""

from typing import TYPE_CHECKING, Any

from ddpm.api import deferred
from ddpm.api.data import prepare
from ddpm.api.editing import inpaint, interpolate, invert, vary
from ddpm.api.evaluating import evaluate, watch
from ddpm.api.models import export, load, strategy
from ddpm.api.sampling import calibrate, progression, sample, save_samples
from ddpm.api.training import train
from ddpm.config import Config, load_config
from ddpm.errors import NumericalError, StopTraining, UserError
from ddpm.training.callbacks import Callback

if TYPE_CHECKING:
    from ddpm.diffusion.losses import Prediction as Prediction
    from ddpm.diffusion.losses import denoising_loss as denoising_loss

__all__ = [
    "Callback",
    "Config",
    "NumericalError",
    "StopTraining",
    "UserError",
    "calibrate",
    "evaluate",
    "export",
    "inpaint",
    "interpolate",
    "invert",
    "load",
    "load_config",
    "prepare",
    "progression",
    "sample",
    "save_samples",
    "strategy",
    "train",
    "vary",
    "watch",
]


def __getattr__(name: str) -> Any:
    """Using these two loads TensorFlow."""
    if name in ("Prediction", "denoising_loss"):
        return getattr(deferred.losses, name)
    raise AttributeError(f"module 'ddpm' has no attribute {name!r}")
