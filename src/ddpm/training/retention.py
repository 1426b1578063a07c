"""Which of a run's checkpoints stay: the newest few, each that ended the run, and snapshots at ever wider steps."""

from collections.abc import Mapping
from typing import Any

from ddpm.config import Config
from ddpm.errors import UserError
from ddpm.formats import checkpoints
from ddpm.formats.checkpoints import FOLDER, SNAPSHOTS


def prune(workdir: str, step: int, keep: int) -> None:
    """After saving `step`, delete the older checkpoints but for the newest `keep` and those that ended a run."""
    for path in _clear_up(workdir, FOLDER, step)[:-keep]:
        try:
            checkpoint = checkpoints.open_checkpoint(path)
        except UserError:
            continue  # there is no telling whose it is, or whether it ended a run
        if not checkpoint.ends_run:
            checkpoints.delete(path)


def keep_snapshot(workdir: str, step: int, config: Config, groups: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
    """Store the weights if `step` is the first to be saved since a power of the square root of two."""
    if not (keep := config.train.keep_snapshots):
        return
    earlier = _clear_up(workdir, SNAPSHOTS, step - 1)
    newest = int(earlier[-1].rpartition("-")[2]) if earlier else 0
    if (step**2).bit_length() > (newest**2).bit_length():
        checkpoints.write(path := checkpoints.step_path(workdir, step, SNAPSHOTS), step, config, groups, notes)
        for surplus in [*earlier, path][:-keep]:
            checkpoints.delete(surplus)


def _clear_up(workdir: str, folder: str, step: int) -> list[str]:
    """Delete what interrupted saves left, and return the run's checkpoints up to `step`, but none that was renamed."""
    own = {
        number: checkpoints.step_path(workdir, number, folder) for number in checkpoints.step_folders(workdir, folder)
    }
    for path in filter(checkpoints.is_interrupted, own.values()):
        checkpoints.delete(path)
    return [path for number, path in own.items() if number <= step and checkpoints.is_checkpoint(path)]
