"""The host's loop: resume, call the compiled steps, report and save."""

import contextlib
import functools
import itertools
import time
import zlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from ddpm.config import Config
from ddpm.data.decoded import ImageSet
from ddpm.data.labels import renumbered
from ddpm.data.pipeline import training_batches
from ddpm.errors import NumericalError, UserError, first_line
from ddpm.evaluation.evaluator import Evaluator
from ddpm.formats import checkpoints
from ddpm.formats.stored import Stored
from ddpm.io import files
from ddpm.model import DiffusionModel, Origin, assign_all
from ddpm.system import distribute, progress
from ddpm.system.runtime import on_this_machine
from ddpm.training import evaluating, retention
from ddpm.training.reporting import Reporter
from ddpm.training.resuming import check_same_run
from ddpm.training.step import Totals, TrainStep
from ddpm.training.stopping import StopRequest
from ddpm.training.warm_start import warm_start

# How long one compiled call should last: the host can't answer a signal or move the progress bar meanwhile.
CALL_SECS = 1.0
# A few skipped steps in a row may be bad luck, and more mean bad weights.
UNLUCKY_SKIPS, MAX_SKIPPED_IN_A_ROW = 2, 25
PROFILED_CALL = 2  # the first traces, and the second finds the pace


class Trainer:
    def __init__(
        self,
        config: Config,
        images: ImageSet,
        workdir: str,
        strategy: distribute.Strategy,
        evaluator: Evaluator | None = None,
        init_from: str | None = None,
        initial: Stored | None = None,
    ) -> None:
        """`initial` is what `init_from` names; it isn't needed to resume."""
        self.config, self.images, self.workdir = config, images, workdir
        self.strategy, self.evaluator, self.init_from = strategy, evaluator, init_from
        self.labels, self.data_digest = None, images.digest
        if config.model.conditional:
            self.labels = renumbered(images.labels, images.classes, config.model.classes)
            self.data_digest += f" {zlib.crc32(self.labels.tobytes()):08x}"
        with strategy.scope():
            self.model = DiffusionModel(config)
        if initial:
            warm_start(self.model, initial)
        self.train_step = TrainStep(self.model)
        self.step = self.saved_step = self._last_good_step = self.skipped = 0
        if earlier := checkpoints.finished(workdir):
            checkpoints.use_newest(earlier, self._resume)
        if np.ptp(distribute.from_all_hosts(strategy, self.step)):
            raise UserError(f"The workers see different checkpoints in {workdir}. Give them a shared --workdir.")

    def train(self, profile: bool = False) -> DiffusionModel:
        """Train to the step limit and return the averaged model. On a signal, save and raise KeyboardInterrupt."""
        kind, replicas = distribute.device_kind(self.strategy), self.strategy.num_replicas_in_sync
        progress.say(f"Model: {self.model.count_params():,} parameters, on {replicas} {kind} replica(s)")
        if self.step >= self.config.train.steps:
            progress.say(f"{self.workdir} is already at step {self.step:,}. Raise train.steps to train further.")
        elif self.step:
            progress.say(f"Resuming {self.workdir} from step {self.step:,}")
        reporter = Reporter(self.workdir, self.strategy)
        try:
            with StopRequest() as stop:
                if self.step:  # the last process may have been stopped between its checkpoint and these
                    self._draw_and_evaluate(stop, reporter, drawn=reporter.has_samples(self.step))
                if self.step < self.config.train.steps:
                    self._loop(stop, reporter, profile)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"Stopped. Run the same command to resume from step {self.saved_step:,}.") from None
        return self.averaged_model()

    def averaged_model(self) -> DiffusionModel:
        self._spare_model.assign_weights(self.train_step.averages)
        run = files.absolute(self.workdir)
        path = checkpoints.step_path(run, self.step)
        self._spare_model.origin = Origin(run, "ema", self.step, run, self.data_digest, checkpoints.own_files(path))
        return self._spare_model

    def save(self) -> None:
        failing = self.step - self._last_good_step
        if self.step == self.saved_step or failing > UNLUCKY_SKIPS:
            return
        if distribute.is_chief(self.strategy):
            notes = {"data_digest": self.data_digest, "skipped_steps": self.skipped, "init_from": self.init_from}
            path = checkpoints.step_path(self.workdir, self.step)
            checkpoints.write(path, self.step, self.config, self.train_step.state, notes)
            if not failing:  # weights in doubt must not push good ones out
                averages, origin = {"ema": self.train_step.averages}, {"data_digest": self.data_digest}
                retention.keep_snapshot(self.workdir, self.step, self.config, averages, origin)
                retention.prune(self.workdir, self.step, self.config.train.keep_checkpoints)
        self.saved_step, self._saved_at = self.step, time.monotonic()

    @functools.cached_property
    def _spare_model(self) -> DiffusionModel:
        with self.strategy.scope():
            return DiffusionModel(self.config)

    def _resume(self, checkpoint: checkpoints.Checkpoint) -> None:
        check_same_run(checkpoint, self.config, self.images, self.data_digest, self.init_from)
        for group, variables in self.train_step.state.items():
            assign_all(variables, checkpoint.read(group))
        self.step = self.saved_step = self._last_good_step = checkpoint.step
        self.skipped, self.init_from = checkpoint.notes["skipped_steps"], checkpoint.notes["init_from"]

    def _loop(self, stop: StopRequest, reporter: Reporter, profile: bool) -> None:
        train = self.config.train
        share = distribute.host_share(self.strategy, train.batch_size)
        with on_this_machine():
            batches = iter(
                training_batches(self.images, train.batch_size, self.config.seed, self.step, share, self.labels)
            )
        intervals = train.summary_every, train.sample_every, self.config.evaluate.every
        steps_per_call, self._saved_at = 1, time.monotonic()
        window, window_secs = np.zeros(len(Totals._fields)), 0.0
        with progress.bar("Training", train.steps, "step", delay=0, initial=self.step) as bar:
            for call in itertools.count():
                count = min(steps_per_call, *map(self._steps_until, intervals))
                # The first call may compile for minutes, with nothing yet to save.
                special = {0: stop.interrupting, PROFILED_CALL: reporter.profile if profile else None}.get(call)
                with (special or contextlib.nullcontext)():
                    started = time.monotonic()
                    window += self._advance(batches, count)
                    secs = time.monotonic() - started
                window_secs += secs
                steps_per_call = int(distribute.from_all_hosts(self.strategy, max(1, int(count * CALL_SECS / secs)))[0])
                bar.set_postfix(loss=f"{window[0] / max(window[2], 1):.4f}", refresh=False)
                bar.update(count)

                if self._due(train.summary_every):
                    reporter.scalars(self.step, self._summary(Totals(*window), window_secs))
                    window, window_secs = np.zeros_like(window), 0.0
                stopping = distribute.from_all_hosts(self.strategy, stop.made).any()
                if stopping or self.step == train.steps or time.monotonic() - self._saved_at >= train.checkpoint_secs:
                    self.save()
                if stopping:
                    raise KeyboardInterrupt
                self._draw_and_evaluate(stop, reporter)
                if self.step == train.steps:
                    return

    def _draw_and_evaluate(self, stop: StopRequest, reporter: Reporter, drawn: bool = False) -> None:
        """Either may take long, so the run is saved first and a signal just abandons them."""
        draw = self._due(self.config.train.sample_every) and not drawn
        evaluator = self.evaluator if self._due(self.config.evaluate.every) else None
        if not (draw or evaluator) or self._last_good_step < self.step:
            return
        self.save()
        with stop.interrupting():
            if draw:
                with self._surviving("sampled"):
                    reporter.samples(self.step, self.averaged_model())
            if evaluator:
                weights = {group: self.train_step.state[group] for group in ("ema", "raw")}
                with self._surviving("evaluated"):
                    evaluating.evaluate(evaluator, self.averaged_model(), self.workdir, weights)

    @contextlib.contextmanager
    def _surviving(self, done: str) -> Iterator[None]:
        try:
            yield
        except (NumericalError, UserError, OSError, MemoryError, tf.errors.ResourceExhaustedError) as error:
            # Only the numbers fail on all workers alike. One that went on alone would leave the others waiting.
            if distribute.has_workers(self.strategy) and not isinstance(error, NumericalError):
                raise
            progress.say(f"Step {self.step:,} was not {done}: {first_line(error)}.")

    def _advance(self, batches: tf.data.Iterator, count: int) -> Totals:
        first, stop = (tf.constant(step, tf.int64) for step in (self.step, self.step + count))
        sums, last_good = self.train_step.run(batches, first, stop)
        totals = Totals(*map(float, sums))
        self.step += count
        self.skipped += count - round(totals.applied)
        self._last_good_step = max(self._last_good_step, int(last_good))
        if self.step - self._last_good_step >= (
            UNLUCKY_SKIPS + 1 if self.step == self.config.train.steps else MAX_SKIPPED_IN_A_ROW
        ):
            remedy = f"Lower train.learning_rate and run again; it will resume from step {self.saved_step:,}."
            if 0 < self._last_good_step <= self.saved_step:
                remedy = f"Delete the checkpoints from that step on in {self.workdir}, and lower train.learning_rate."
            raise NumericalError(f"Training diverged: no finite gradient since step {self._last_good_step:,}. {remedy}")
        return totals

    def _summary(self, totals: Totals, secs: float) -> dict[str, float]:
        values = {
            "train/pnorm": self.train_step.parameter_norm(),
            "train/lr": float(self.train_step.learning_rate(self.step - 1)),
            "train/steps_per_sec": totals.applied / secs,
            "train/images_per_sec": totals.applied * self.config.train.batch_size / secs,
            "train/skipped_steps": self.skipped,
        }
        if totals.applied:
            values |= {"train/loss": totals.loss / totals.applied, "train/gnorm": totals.gradient_norm / totals.applied}
        return values

    def _steps_until(self, interval: int) -> int:
        """To the next multiple of `interval`, or to the end."""
        left = self.config.train.steps - self.step
        return min(left, interval - self.step % interval) if interval else left

    def _due(self, interval: int) -> bool:
        return interval > 0 and (self.step % interval == 0 or self.step == self.config.train.steps)
