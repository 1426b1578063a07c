"""The host's loop: resume, call the compiled steps, report and save."""

import contextlib
import functools
import itertools
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ddpm.data.image_set import ImageSet
from ddpm.data.labels import renumbered
from ddpm.data.pipeline import own_errors, training_batches
from ddpm.errors import NumericalError, StopTraining, UserError, first_line, option
from ddpm.evaluation.evaluator import Evaluator
from ddpm.formats import checkpoints
from ddpm.io import files
from ddpm.model import DiffusionModel, Origin, assign_all
from ddpm.system import distribute, progress
from ddpm.training import evaluating, reporting
from ddpm.training.callbacks import Callback
from ddpm.training.resuming import check_same_run
from ddpm.training.saving import Saver
from ddpm.training.step import TrainStep
from ddpm.training.stopping import StopRequest

# How long one compiled call should last: the host can't answer a signal or move the progress bar meanwhile.
CALL_SECS = 1.0
# A few skipped steps in a row may be bad luck, and more mean bad weights.
UNLUCKY_SKIPS, MAX_SKIPPED_IN_A_ROW = 2, 25
PROFILED_CALL = 2  # the first traces, and the second finds the pace


class Trainer:
    def __init__(
        self,
        train_step: TrainStep,
        images: ImageSet,
        workdir: str,
        evaluator: Evaluator | None = None,
        init_from: str | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.train_step, self.images, self.workdir, self.evaluator = train_step, images, workdir, evaluator
        self.model, self.config, self.strategy = train_step.model, train_step.config, train_step.strategy
        self.is_chief = distribute.is_chief(self.strategy)
        self.init_from, self.callbacks, self.stopped_early = init_from, callbacks if self.is_chief else (), False
        self.conditions, self.data_digest = {}, images.digest
        if self.config.model.conditional:
            self.conditions["labels"] = renumbered(
                images.labels, images.classes, self.config.model.classes, images.no_labels
            )
            self.data_digest += f" {zlib.crc32(self.conditions['labels'].tobytes()):08x}"
        self.step = self._last_good_step = self.skipped = 0
        self.saver = Saver(workdir, self.config, self.is_chief, functools.partial(self._notify, "on_checkpoint"))
        self._window: dict[str, float] = {}
        """Sums since the last scalars were written."""
        if earlier := checkpoints.finished(workdir):
            checkpoints.use_newest(earlier, self._resume)
        if np.ptp(distribute.from_all_hosts(self.strategy, self.step)):
            raise UserError(f"The workers see different checkpoints in {workdir}. Give them a shared {option.workdir}.")
        if distribute.has_workers(self.strategy) and np.ptp(
            distribute.from_all_hosts(self.strategy, int(self.model.digest()[:8], 16))
        ):
            raise UserError(f"The workers start from different weights. Give {option.network} a class or a function.")

    def train(self, profile: bool = False) -> DiffusionModel:
        """Train to the step limit and return the averaged model. On a signal, save and raise KeyboardInterrupt."""
        self.describe()
        try:
            with StopRequest() as stop, self._finishing_writes():
                if self.step >= self.config.train.steps:
                    self.save(again=not self._ended_run)  # lowering train.steps has just made it the last
                if self.step:  # the last process may have been stopped between its checkpoint and these
                    drawn = files.exists(reporting.samples_path(self.workdir, self.step))
                    self._draw_and_evaluate(stop, drawn=bool(distribute.from_all_hosts(self.strategy, drawn)[0]))
                if not self._is_over():
                    self._loop(stop, profile)
                if self.stopped_early:
                    self.save(again=True)
                    progress.say(f"A callback ended the run at step {self.step:,}")
        except KeyboardInterrupt:
            resumed = self.saver.whole_step
            raise KeyboardInterrupt(f"Stopped. Run the same command to resume from step {resumed:,}.") from None
        return self.averaged_model()

    def describe(self) -> None:
        kind, replicas = distribute.device_kind(self.strategy), self.strategy.num_replicas_in_sync
        progress.say(f"Model: {self.model.count_params():,} parameters, on {replicas} {kind} replica(s)")
        if self.step >= self.config.train.steps:
            progress.say(f"{self.workdir} is already at step {self.step:,}. Raise train.steps to train further.")
        elif self.step:
            progress.say(f"Resuming {self.workdir} from step {self.step:,}")

    def batches(self) -> distribute.Feed:
        """From the current step on."""
        size, seed = self.config.train.batch_size, self.config.seed
        return distribute.feed(
            self.strategy,
            lambda part: training_batches(self.images, size, seed, self.step, part, self.conditions),
            size,
        )

    def averaged_model(self) -> DiffusionModel:
        self._spare_model.assign_weights(self.train_step.averages)
        run = files.absolute(self.workdir)
        read_from = checkpoints.own_files(checkpoints.step_path(run, self.step))
        self._spare_model.origin = Origin(run, "ema", self.step, run, self.data_digest, read_from)
        return self._spare_model

    def save(self, again: bool = False) -> None:
        failing = self.step - self._last_good_step
        if (again or self.step != self.saver.begun_step) and failing <= UNLUCKY_SKIPS:
            notes = {"data_digest": self.data_digest, "skipped_steps": self.skipped, "init_from": self.init_from}
            notes |= {"window": self._window} | ({"stopped_early": True} if self.stopped_early else {})
            self.saver.save(self.step, self.train_step.state, notes, trusted=not failing)

    def _save_unless_busy(self) -> None:
        if not (self.config.train.checkpoint_secs and self.saver.is_busy()):
            self.save()

    @contextlib.contextmanager
    def _finishing_writes(self) -> Iterator[None]:
        """However training ends, what was queued is written. Only a further signal cuts that short."""
        with contextlib.closing(self.saver.background) as background:
            try:
                yield
            finally:
                background.collect(wait=True)

    @functools.cached_property
    def _spare_model(self) -> DiffusionModel:
        with self.strategy.scope():
            return self.model.fresh_copy()

    def _resume(self, checkpoint: checkpoints.Checkpoint) -> None:
        check_same_run(checkpoint, self.config, self.images, self.data_digest, self.init_from)
        for group, variables in self.train_step.state.items():
            assign_all(variables, checkpoint.read(group))
        self.step = self.saver.begun_step = self.saver.whole_step = self._last_good_step = checkpoint.step
        self.skipped, self.init_from = checkpoint.notes["skipped_steps"], checkpoint.notes["init_from"]
        self._window, self._ended_run = checkpoint.notes.get("window", {}), checkpoint.ends_run

    def _loop(self, stop: StopRequest, profile: bool) -> None:
        train, batches, background = self.config.train, self.batches(), self.saver.background
        scalars = reporting.Scalars(self.workdir, self.step, background) if self.is_chief else None
        intervals = train.summary_every, train.sample_every, self.config.evaluate.every
        steps_per_call = 1
        self._counted_until = self.saver.begun_at = time.monotonic()
        with progress.bar("Training", train.steps, "step", delay=0, initial=self.step) as bar:
            for call in itertools.count():
                count = min(steps_per_call, *map(self._steps_until, intervals))
                with contextlib.ExitStack() as stack:
                    if call == 0:  # it may compile for minutes, with nothing yet to save
                        stack.enter_context(stop.interrupting())
                    if call == PROFILED_CALL and profile and self.is_chief:
                        stack.enter_context(tf.profiler.experimental.Profile(self.workdir))
                    secs = self._advance(batches, count)
                steps_per_call = int(distribute.from_all_hosts(self.strategy, max(1, int(count * CALL_SECS / secs)))[0])
                bar.set_postfix(
                    loss=f"{self._window['train/loss'] / max(self._window['applied'], 1):.4f}", refresh=False
                )
                bar.update(count)

                if self._due(train.summary_every):
                    values, self._window = self._summary(), {}
                    if scalars:
                        scalars.write(self.step, values)
                    self._notify("on_step", self.step, values)
                background.collect()
                stopping = distribute.from_all_hosts(self.strategy, stop.made).any()
                if stopping or self.step == train.steps:
                    self.save()
                elif time.monotonic() - self.saver.begun_at >= train.checkpoint_secs:
                    self._save_unless_busy()
                if stopping:
                    raise KeyboardInterrupt
                self._draw_and_evaluate(stop)
                if self._is_over():
                    return

    def _is_over(self) -> bool:
        self.stopped_early = bool(distribute.from_all_hosts(self.strategy, self.stopped_early).any())
        return self.stopped_early or self.step >= self.config.train.steps

    def _notify(self, event: str, step: int, value: Any) -> None:
        for callback in self.callbacks:
            try:
                getattr(callback, event)(step, value)
            except StopTraining:
                self.stopped_early = True
            except Exception:
                self.save()  # a mistake in a callback must not cost the steps since the last checkpoint
                raise

    def _draw_and_evaluate(self, stop: StopRequest, drawn: bool = False) -> None:
        """Either may take long, so the run is saved meanwhile and a signal just abandons them."""
        draw = self._due(self.config.train.sample_every) and not drawn
        evaluator = self.evaluator if self._due(self.config.evaluate.every) else None
        if not (draw or evaluator) or self._last_good_step < self.step:
            return
        self._save_unless_busy()
        events: dict[str, Any] = {}
        try:
            with stop.interrupting():
                if draw:
                    with self._surviving("sampled"):
                        events["on_samples"] = images = reporting.preview(self.averaged_model())
                        write = functools.partial(
                            reporting.write_samples, self.workdir, self.step, self.model.view(images).copy()
                        )
                        self.saver.write_result(write)
                if evaluator:
                    weights = {group: self.train_step.state[group] for group in ("ema", "raw")}
                    with self._surviving("evaluated"):
                        events["on_evaluation"] = evaluating.evaluate(
                            evaluator, self.averaged_model(), self.workdir, weights, self.saver.write_result
                        )
                self.saver.background.collect()
                for event, value in events.items():
                    self._notify(event, self.step, value)
        except KeyboardInterrupt:
            self.save()
            raise

    @contextlib.contextmanager
    def _surviving(self, done: str) -> Iterator[None]:
        try:
            yield
        except (NumericalError, UserError, OSError, MemoryError, tf.errors.ResourceExhaustedError) as error:
            # Only the numbers fail on all workers alike. One that went on alone would leave the others waiting.
            if distribute.has_workers(self.strategy) and not isinstance(error, NumericalError):
                raise
            progress.say(f"Step {self.step:,} was not {done}: {first_line(error)}.")

    def _advance(self, batches: distribute.Feed, count: int) -> float:
        """Take `count` steps, and return the seconds that they took."""
        started = time.monotonic()
        first, stop = (tf.constant(step, tf.int64) for step in (self.step, self.step + count))
        with own_errors():
            totals, last_good = self.train_step.run(batches, first, stop)
        sums = dict(zip(self.train_step.gradients.loss_names, totals.losses.numpy().tolist(), strict=False))
        sums |= {"train/gnorm": float(totals.gradient_norm), "applied": float(totals.applied)}
        # The reported rates count all the time between steps too.
        sums["secs"] = time.monotonic() - self._counted_until
        self._counted_until += sums["secs"]
        self._window = {name: self._window.get(name, 0) + value for name, value in sums.items()}
        self.step += count
        self.skipped += count - round(sums["applied"])
        self._last_good_step = max(self._last_good_step, int(last_good))
        if self.step - self._last_good_step >= (
            UNLUCKY_SKIPS + 1 if self.step == self.config.train.steps else MAX_SKIPPED_IN_A_ROW
        ):
            remedy = f"Lower train.learning_rate and run again; it will resume from step {self.saver.begun_step:,}."
            if 0 < self._last_good_step <= self.saver.begun_step:
                remedy = f"Delete the checkpoints from that step on in {self.workdir}, and lower train.learning_rate."
            raise NumericalError(f"Training diverged: no finite gradient since step {self._last_good_step:,}. {remedy}")
        return self._counted_until - started

    def _summary(self) -> dict[str, float]:
        sums = dict(self._window)
        applied, secs = sums.pop("applied"), sums.pop("secs")
        return {name: total / applied for name, total in sums.items() if applied} | {
            "train/pnorm": self.train_step.parameter_norm(),
            "train/lr": float(self.train_step.learning_rate(self.step - 1)),
            "train/steps_per_sec": applied / secs,
            "train/images_per_sec": applied * self.config.train.batch_size / secs,
            "train/skipped_steps": self.skipped,
        }

    def _steps_until(self, interval: int) -> int:
        """The number of steps to the next multiple of `interval`, or to the end."""
        left = self.config.train.steps - self.step
        return min(left, interval - self.step % interval) if interval else left

    def _due(self, interval: int) -> bool:
        return interval > 0 and (self.step % interval == 0 or self.step == self.config.train.steps)
