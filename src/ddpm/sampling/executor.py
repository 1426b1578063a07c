"""Runs any `Plan` on the model's replicas. One row is compiled, and a loop in the graph steps through the table."""

import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from ddpm.diffusion.conditions import Conditions
from ddpm.io.resumable import Workspace
from ddpm.io.rows import StoredRows
from ddpm.model import DiffusionModel, check_finite
from ddpm.networks.inference import Precomputed
from ddpm.sampling.guidance import Denoiser, guided, keeping
from ddpm.sampling.plan import Plan
from ddpm.system import distribute, progress, randomness
from ddpm.system.randomness import Purpose

# The most rows that one dispatch from Python takes. A CPU is slow enough to show progress after each.
ROWS_AT_ONCE = {"CPU": 1, "GPU": 50, "TPU": 50}


class Job(NamedTuple):
    """All that decides a set of samples. Sample i takes entry i of each array, which is repeated if it is short."""

    plan: Plan
    num: int
    seed: int = 0
    conditions: Conditions = {}  # noqa: RUF012
    start: np.ndarray | None = None
    """x at the plan's first time, in place of fresh noise."""
    known: np.ndarray | None = None
    """Float32 NHWC images, NaN wherever the model is free to paint."""
    shared_rows: int | None = None
    """If set, all samples take sample 0's starting noise, and its noise in this many rows."""
    noise_numbers: np.ndarray | None = None
    """If set, these stand for the samples' own numbers in choosing their noise."""


class Row(NamedTuple):
    """One row of a plan or, with an array in each field, several."""

    number: Any
    t: Any
    x_coefficients: Any
    x0_coefficients: Any
    noise_coefficients: Any
    tolerance: Any
    noise_from_model: Any

    def at(self, index: Any) -> "Row":
        return Row(*(tf.gather(column, index) for column in self))


def rows(plan: Plan) -> Row:
    """Whole numbers are int64, as TensorFlow keeps int32 in the host's memory."""
    tolerance = np.full(len(plan), 1e-20 if plan.clip else np.inf) if plan.tolerance is None else plan.tolerance
    from_model = np.full(len(plan), plan.noise_from_model)
    floats = plan.x_coefficients, plan.x0_coefficients, plan.noise_coefficients, tolerance, from_model
    return Row(np.arange(len(plan)), plan.t.astype(np.int64), *(column.astype(np.float32) for column in floats))


def apply_row(
    denoise: Denoiser, row: Row, x: tf.Tensor, past: tf.Tensor, noise: tf.Tensor | None
) -> tuple[tf.Tensor, ...]:
    """The next x, and `past` ([B, calls, H, W, C], newest first) with this call's x0 pushed onto it."""
    x0, log_variance = denoise(x, tf.fill(tf.shape(x)[:1], tf.cast(row.t, tf.int32)))
    clipped = tf.clip_by_value(x0, -1, 1)
    excess = tf.sqrt(tf.reduce_mean(tf.square(x0 - clipped), axis=[1, 2, 3], keepdims=True))
    # Clipping sets in gradually, up to twice the tolerance. An infinity becomes a NaN here, and is caught at the end.
    x0 = clipped + tf.clip_by_value(2 - excess / row.tolerance, 0, 1) * (x0 - clipped)
    past = tf.concat([x0[:, None], past[:, :-1]], axis=1)
    x = row.x_coefficients * x + tf.reduce_sum(row.x0_coefficients[:, None, None, None] * past, axis=1)
    if noise is not None:
        x += row.noise_coefficients * tf.exp(0.5 * row.noise_from_model * log_variance) * noise
    return x, past


def noise(purpose: Purpose, seed: tf.Tensor, row: tf.Tensor, examples: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return randomness.normal(randomness.key(seed, purpose, row, examples), shape)


class Executor:
    def __init__(self, model: DiffusionModel) -> None:
        self.strategy = strategy = model.distribute_strategy
        self.shape = shape = model.codec.shape
        alone_on_cpu = strategy.num_replicas_in_sync == 1 and distribute.device_kind(strategy) == "CPU"
        self.precomputed = Precomputed(model.network) if alone_on_cpu else None
        network = self.precomputed.network if self.precomputed else model.network
        # Only a weak reference, as the model owns its executor.
        self._denoise = functools.partial(DiffusionModel.denoise, cast(Any, weakref.proxy(model)), network)
        self.take_row = distribute.compiled(strategy, self._take_row)
        self.advance = distribute.traced(lambda *arguments: strategy.run(self._take_rows, arguments))
        self.start = distribute.on_replicas(
            strategy, lambda seed, examples: noise(Purpose.STARTING_NOISE, seed, 0, examples, shape)
        )

    def run(self, job: Job, examples: np.ndarray, pauses: Sequence[int] = ()) -> Iterator[tuple[int, Any, Any]]:
        """One global batch. It yields the number of rows done, x and the predicted x0, still on the replicas.

        It yields at the end, after each number of rows in `pauses`, and every so often in between.
        """
        numbers, table = examples[distribute.host_share(self.strategy, len(examples))].astype(np.int64), rows(job.plan)
        arrays = {"conditions": dict(job.conditions)} | ({} if job.known is None else {"known": job.known})
        inputs = tf.nest.map_structure(lambda array: array[numbers % len(array)], arrays)
        past = np.zeros((len(numbers), table.x0_coefficients.shape[1], *self.shape), np.float32)
        keyed = [n if job.noise_numbers is None else job.noise_numbers[n] for n in (numbers, 0 * numbers)]
        own, shared, past, inputs = distribute.shard(self.strategy, (*keyed, past, inputs))
        if job.plan.guidance != 1:
            inputs["guidance"] = tf.constant(job.plan.guidance, tf.float32)
        seed = tf.constant(job.seed, tf.int64)
        if job.start is None:
            x = self.start(seed, own if job.shared_rows is None else shared)
        else:
            x = distribute.shard(self.strategy, job.start[numbers])
        most, shared_rows = ROWS_AT_ONCE[distribute.device_kind(self.strategy)], job.shared_rows or 0
        stops = sorted({*range(0, len(job.plan), most), *pauses, shared_rows, len(job.plan)})
        for first, stop in itertools.pairwise(stops):
            if job.plan.noise_coefficients.any():
                inputs["noise"] = seed, shared if first < shared_rows else own
            padded = np.minimum(first + np.arange(most), stop - 1)  # so that the step count never causes a trace
            part = Row(*(tf.constant(column[padded]) for column in table))
            x, past, x0 = self.advance(part, tf.constant(stop - first), x, past, inputs)
            yield stop, x, x0

    def _take_rows(self, table: Row, count: tf.Tensor, x: tf.Tensor, past: tf.Tensor, inputs: dict[str, Any]) -> Any:
        """The host counts the rows for the loop and the device for itself, so that neither waits for the other."""

        def body(done: tf.Tensor, *state: tf.Tensor) -> Any:
            return done + 1, *self.take_row(table, *state, inputs)

        start = 0, tf.constant(0, tf.int64), x, past
        if table.t.shape[0] == 1:  # a loop takes a second longer to start
            *_, x, past = body(*map(tf.convert_to_tensor, start))
        else:
            *_, x, past = tf.while_loop(lambda done, *_: done < count, body, start, parallel_iterations=1)
        return x, past, past[:, 0]

    def _take_row(self, table: Row, index: tf.Tensor, x: tf.Tensor, past: tf.Tensor, inputs: dict[str, Any]) -> Any:
        row, fresh = table.at(index), None
        denoiser = guided(self._denoise, inputs["conditions"], inputs.get("guidance"))
        denoiser = keeping(denoiser, inputs["known"]) if "known" in inputs else denoiser
        if "noise" in inputs:
            seed, examples = inputs["noise"]
            fresh = noise(Purpose.SAMPLING_NOISE, seed, row.number, examples, self.shape)
        return index + 1, *apply_row(denoiser, row, distribute.across_cores(self.strategy, x), past, fresh)


_executors: weakref.WeakKeyDictionary[DiffusionModel, Executor] = weakref.WeakKeyDictionary()


def executor_for(model: DiffusionModel) -> Executor:
    """It is kept as long as the model is, so that a second call doesn't trace again."""
    if model not in _executors:
        _executors[model] = Executor(model)
    return _executors[model]


def generate(
    model: DiffusionModel, job: Job, first: int = 0, shown_rows: Sequence[int] | None = None, same_weights: bool = False
) -> Iterator[np.ndarray]:
    """The samples from number `first` on, in float32 batches. `same_weights` promises no change since the last job.

    With `shown_rows` a batch is [B, frames, H, W, C]: the x0 that those rows predicted, and then the sample.
    """
    executor, strategy = executor_for(model), model.distribute_strategy
    if executor.precomputed and not same_weights:
        executor.precomputed.refresh()
    size = distribute.even_batch_size(strategy, job.num, model.inference_batch(job.num, job.plan.guidance))
    starts = range(first, job.num, size)
    with progress.bar("Sampling", len(starts) * len(job.plan), "call", leave=False) as bar:
        for start in starts:
            examples, frames = np.minimum(np.arange(start, start + size), job.num - 1), []  # the last batch is padded
            pauses, shown = [row + 1 for row in shown_rows or ()], 0
            for done, x, x0 in executor.run(job, examples, pauses):  # noqa: B007
                if done in pauses:
                    frames.append(distribute.gather(strategy, x0))
                bar.update(done - shown)
                shown = done
            samples = distribute.gather(strategy, x)
            yield (samples if shown_rows is None else np.stack([*frames, samples], axis=1))[: job.num - start]


def draw(model: DiffusionModel, job: Job, shown_rows: Sequence[int] | None = None) -> np.ndarray:
    """The samples as pixels."""
    return np.concatenate([model.to_pixels(batch) for batch in generate(model, job, shown_rows=shown_rows)])


def solve(model: DiffusionModel, job: Job, same_weights: bool = False) -> np.ndarray:
    """Where the plan leads, as the network's own unclipped values."""
    return check_finite(np.concatenate(list(generate(model, job, same_weights=same_weights))))


def stored_samples(space: Workspace, model: DiffusionModel, job: Job) -> StoredRows:
    """The samples as pixels on disk, continuing any that an interrupted job left."""
    asked = [np.asarray(value).tolist() for value in tf.nest.flatten(job[1:])]
    key = [model.digest(), model.config.model.precision, job.plan.digest(), job.plan.guidance, asked]
    key.append(distribute.device_kind(model.distribute_strategy))  # each kind rounds its own way
    shape = (job.num, *model.config.data.shape)
    return space.rows(
        "samples", key, shape, model.codec.values.dtype, lambda first: map(model.to_pixels, generate(model, job, first))
    )
