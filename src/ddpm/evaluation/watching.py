"""Following a running job's checkpoints."""

from collections.abc import Iterator
from time import sleep
from typing import Any

from ddpm.errors import UserError
from ddpm.formats import checkpoints, loading, native
from ddpm.formats.stored import Weights
from ddpm.io import files
from ddpm.model import DiffusionModel
from ddpm.networks.building import Network
from ddpm.system import progress
from ddpm.system.distribute import Strategy

POLL_SECS = 2


def each_checkpoint(
    workdir: str, weights: Weights, strategy: Strategy, network: Network | None, changes: dict[str, Any]
) -> Iterator[DiffusionModel]:
    """One model, given each checkpoint's weights in turn, oldest first, until the run's last step."""
    if loading.is_foreign(workdir) or checkpoints.is_checkpoint(workdir) or checkpoints.enclosing_run(workdir):
        raise UserError(
            f"'{workdir}' is not a run's folder, so nothing new will appear in it. Evaluate it without watching."
        )
    model, seen, waiting = None, set(), False
    while True:
        new = [path for path in checkpoints.finished(workdir) if path not in seen]
        if not new:
            if not waiting:
                absent = "" if files.exists(workdir) else ", which doesn't exist yet"
                progress.say(f"Waiting for a new checkpoint in {workdir}{absent}")
            waiting = True
            sleep(POLL_SECS)
            continue
        waiting = False
        seen.add(new[0])
        last = False
        try:
            checkpoint = checkpoints.open_checkpoint(new[0])
            last = checkpoint.ends_run
            stored = native.from_checkpoint(checkpoint, weights)
        except checkpoints.Damaged as error:
            progress.say(f"{error if checkpoints.is_checkpoint(new[0]) else f'{new[0]} was pruned.'} Skipping it.")
        else:
            model = model or loading.build(stored, strategy, network, changes)
            model.assign_weights(stored.weights)
            model.origin = stored.origin
            yield model
        # The limit is each checkpoint's own, and a later one may have raised it.
        if last and seen.issuperset(checkpoints.finished(workdir)):
            return
