"""A run's folder: who may train in it, and what it may hold beforehand."""

import contextlib
import hashlib
import os
from collections.abc import Iterable

import numpy as np

from ddpm.errors import UserError, option
from ddpm.formats import checkpoints, loading
from ddpm.io import files, lease, outputs
from ddpm.training.reporting import SCALARS

LEASE = ".trainer"
# A run writes these only after its first checkpoint.
RESULTS = (checkpoints.SNAPSHOTS, "samples", "best", "evaluation")


def sole_trainer(workdir: str) -> contextlib.AbstractContextManager:
    refusal = f"Another trainer is using {workdir}. Stop it, or choose another {option.workdir}."
    return lease.held(os.path.join(workdir, LEASE), refusal)


def check(workdir: str, data: Iterable[object]) -> None:
    """Refuse a folder where the run would write among its own data, or beside files that would pass for its own."""
    if loading.is_foreign(workdir) or checkpoints.is_checkpoint(workdir):
        raise UserError(
            f"{workdir} holds a model, not a run. Give it as {option.init_from}, with another {option.workdir}."
        )
    if outer := checkpoints.enclosing_run(workdir):
        raise UserError(f"{workdir} holds the checkpoints of a run. To resume that, give {option.workdir} {outer}.")
    parts = [os.path.join(workdir, name) for name in (checkpoints.FOLDER, *RESULTS)]
    if source := outputs.overlapped(parts, data):
        raise UserError(
            f"The run's files in {workdir} would join its own data. Choose a {option.workdir} apart from '{source}'."
        )
    if checkpoints.finished(workdir):
        return
    scalars = os.path.join(workdir, SCALARS)
    if files.exists(scalars) and not files.read(scalars).startswith((b"step,train/", b"step\n")):
        raise UserError(
            f"{scalars} is not ddpm's, and the run would replace it. Move it, or choose another {option.workdir}."
        )
    for part in parts:
        found = (os.path.join(part, name) for name in files.names_in(part) if not name.startswith("."))
        if other := next((path for path in found if not checkpoints.is_interrupted(path)), None):
            raise UserError(
                f"{workdir} has no checkpoint to resume, but holds {other}, from an earlier run or another program. "
                f"Move {part} away, or choose another {option.workdir}."
            )


def array_path(workdir: str, array: np.ndarray) -> str:
    """Where a run keeps the array that it was given, so that it can resume and be evaluated without it."""
    digest = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
    return os.path.join(files.absolute(workdir), f"data-{digest[:12]}.npy")


def keep_array(path: str, array: np.ndarray) -> None:
    if not files.exists(path):
        with files.writing(path) as file:
            np.save(file, array)
