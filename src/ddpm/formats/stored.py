"""What every format is read into."""

import dataclasses
import json
from typing import Any, Literal

import numpy as np

from ddpm.config import Config
from ddpm.errors import UserError, first_line
from ddpm.io import files
from ddpm.model import Origin

Weights = Literal["ema", "raw"]


@dataclasses.dataclass
class Stored:
    config: Config
    weights: dict[str, np.ndarray]
    """Under the names that `DiffusionModel.named_weights` gives."""
    origin: Origin


def read_settings(path: str) -> dict[str, Any]:
    """Another program's JSON file."""
    try:
        settings = json.loads(files.read(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({first_line(error)}). Get a fresh copy.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path} holds no settings. Get a fresh copy.")
    return settings


def unsupported(source: str, setting: str, value: Any, supported: Any) -> UserError:
    return UserError(f"Can't load '{source}': its {setting} is {value!r}, and only {supported} is supported.")
