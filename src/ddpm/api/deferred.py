"""The modules that need TensorFlow, which are imported when first used.

Until then a TPU can still be chosen, and a mistake is reported without seconds of loading.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ddpm.system.runtime import load_tensorflow


class _Deferred:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        load_tensorflow()
        return getattr(importlib.import_module(f"ddpm.{self._name}"), attribute)


if TYPE_CHECKING:
    from ddpm import model
    from ddpm.data import opening
    from ddpm.diffusion import losses
    from ddpm.evaluation import report, watching
    from ddpm.evaluation import requests as evaluation
    from ddpm.formats import exporting, loading
    from ddpm.sampling import calibration, editing, executor
    from ddpm.sampling import requests as sampling
    from ddpm.system import strategies
    from ddpm.training import runs
else:
    model, losses, opening, strategies = map(
        _Deferred, ["model", "diffusion.losses", "data.opening", "system.strategies"]
    )
    evaluation, report, watching = (_Deferred(f"evaluation.{name}") for name in ["requests", "report", "watching"])
    exporting, loading, runs = map(_Deferred, ["formats.exporting", "formats.loading", "training.runs"])
    sampling, calibration, editing, executor = (
        _Deferred(f"sampling.{name}") for name in ["requests", "calibration", "editing", "executor"]
    )
