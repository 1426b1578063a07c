"""Runs any `Plan` on the model's replicas. One row is compiled; the host steps through the table."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ddpm.errors import NumericalError
from ddpm.io.resumable import Workspace
from ddpm.io.rows import Rows
from ddpm.model import DiffusionModel
from ddpm.networks.inference import DerivedWeights
from ddpm.sampling.guidance import Denoiser, Steering, steered
from ddpm.sampling.plan import Plan
from ddpm.system import distribute, memory, progress, randomness
from ddpm.system.randomness import Purpose

# Tables are padded to a multiple of this many past calls, so that nearly all share one trace.
HISTORY_BLOCK = 16
UNSTEERED = Steering()


class Row(NamedTuple):
    number: Any
    t: Any
    x_coefficients: Any
    x0_coefficients: Any
    noise_coefficients: Any
    tolerance: Any
    noise_from_model: Any


def rows(plan: Plan) -> list[Row]:
    tolerance = np.full(len(plan), 1e-20 if plan.clip else np.inf) if plan.tolerance is None else plan.tolerance
    a, b, c = (
        column.astype(np.float32) for column in (plan.x_coefficients, plan.x0_coefficients, plan.noise_coefficients)
    )
    b = np.pad(b, [(0, 0), (0, -b.shape[1] % HISTORY_BLOCK)])
    from_model = np.float32(plan.noise_from_model)
    return [
        Row(np.int32(i), np.int32(t), a[i], b[i], c[i], np.float32(tolerance[i]), from_model)
        for i, t in enumerate(plan.t)
    ]


def apply_row(denoise: Denoiser, row: Row, x: tf.Tensor, past: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """The next x, and `past` ([B, calls, H, W, C], newest first) with this call's x0 pushed onto it."""
    x0, log_variance = denoise(x, tf.fill(tf.shape(x)[:1], row.t))
    clipped = tf.clip_by_value(x0, -1, 1)
    excess = tf.sqrt(tf.reduce_mean(tf.square(x0 - clipped), axis=[1, 2, 3], keepdims=True))
    # Clipping sets in gradually, up to twice the tolerance. An infinity becomes a NaN here, and is caught at the end.
    x0 = clipped + tf.clip_by_value(2 - excess / row.tolerance, 0, 1) * (x0 - clipped)
    past = tf.concat([x0[:, None], past[:, :-1]], axis=1)
    spread = row.noise_coefficients * tf.exp(0.5 * row.noise_from_model * log_variance)
    return row.x_coefficients * x + tf.reduce_sum(
        row.x0_coefficients[:, None, None, None] * past, axis=1
    ) + spread * noise, past


def check_finite(x: np.ndarray) -> np.ndarray:
    if not np.isfinite(x).all():
        raise NumericalError(
            "The model produced non-finite pixels. Its weights have probably diverged; try an earlier checkpoint."
        )
    return x


def to_pixels(x: np.ndarray) -> np.ndarray:
    return np.rint((np.clip(check_finite(x), -1, 1) + 1) * 127.5).astype(np.uint8)


class Executor:
    def __init__(self, model: DiffusionModel) -> None:
        self.strategy = strategy = model.distribute_strategy
        self.shape = shape = model.config.data.shape
        proxy: Any = weakref.proxy(model)  # the model owns its executor
        self.derived = derived = DerivedWeights()
        alone_on_cpu = strategy.num_replicas_in_sync == 1 and distribute.device_kind(strategy) == "CPU"

        def start(seed: tf.Tensor, examples: tf.Tensor) -> tf.Tensor:
            return randomness.normal(randomness.key(seed, Purpose.STARTING_NOISE, 0, examples), shape)

        def advance(
            row: Row, seed: tf.Tensor, examples: tf.Tensor, x: tf.Tensor, past: tf.Tensor, inputs: dict[str, tf.Tensor]
        ) -> Any:
            noise = randomness.normal(randomness.key(seed, Purpose.SAMPLING_NOISE, row.number, examples), shape)
            denoise = steered(proxy, inputs, inputs.get("guidance"))
            with derived.in_use() if alone_on_cpu else contextlib.nullcontext():
                x, past = apply_row(denoise, row, distribute.across_cores(strategy, x), past, noise)
            return x, past, past[:, 0]

        self.start = distribute.on_replicas(strategy, start)
        self.advance = distribute.on_replicas(strategy, advance)

    def run(
        self,
        plan: Plan,
        seed: int,
        examples: np.ndarray,
        noise: np.ndarray | None = None,
        steering: Steering = UNSTEERED,
    ) -> Iterator[tuple[Any, Any]]:
        """One global batch. After each row, yields x and the predicted x0, still on the replicas."""
        share = distribute.host_share(self.strategy, len(examples))
        seed_tensor, numbers, table = tf.constant(seed, tf.int64), examples[share].astype(np.int64), rows(plan)
        past = np.zeros((len(numbers), len(table[0].x0_coefficients), *self.shape), np.float32)
        noise_numbers = [
            n if steering.noise_numbers is None else steering.noise_numbers[n] for n in (numbers, 0 * numbers)
        ]
        own, shared, past, inputs = distribute.shard(self.strategy, (*noise_numbers, past, steering.inputs(numbers)))
        if plan.guidance != 1:
            inputs["guidance"] = tf.constant(plan.guidance, tf.float32)
        if noise is None:
            x = self.start(seed_tensor, own if steering.shared_rows is None else shared)
        else:
            x = distribute.shard(self.strategy, noise[share])
        for row in table:
            noise_of = shared if row.number < (steering.shared_rows or 0) else own
            x, past, x0 = self.advance(Row(*map(tf.constant, row)), seed_tensor, noise_of, x, past, inputs)
            yield x, x0


_executors: weakref.WeakKeyDictionary[DiffusionModel, Executor] = weakref.WeakKeyDictionary()


def executor_for(model: DiffusionModel) -> Executor:
    """Kept as long as the model is, so that a second call doesn't trace again."""
    if model not in _executors:
        _executors[model] = Executor(model)
    return _executors[model]


def generate(
    model: DiffusionModel,
    plan: Plan,
    count: int,
    seed: int,
    noise: np.ndarray | None = None,
    first: int = 0,
    steering: Steering = UNSTEERED,
    shown_rows: Sequence[int] | None = None,
) -> Iterator[np.ndarray]:
    """Samples number `first` up to `count`, in float32 batches.

    With `shown_rows` a batch is [B, frames, H, W, C]: the x0 that those rows predicted, and then the sample.
    """
    executor = executor_for(model)
    executor.derived.refresh()
    strategy = executor.strategy
    most = distribute.inference_batch(distribute.device_kind(strategy), model.config, plan.guidance)
    size = distribute.even_batch_size(strategy, count, most)
    memory.check_inference(model.config, distribute.device_kind(strategy), size // strategy.num_replicas_in_sync)
    starts = range(first, count, size)
    with progress.bar("Sampling", len(starts) * len(plan), "call", leave=False) as bar:
        for start in starts:
            examples = np.minimum(np.arange(start, start + size), count - 1)  # the last batch is padded
            calls, frames = executor.run(plan, seed, examples, None if noise is None else noise[examples], steering), []
            for row, (x, x0) in enumerate(calls):  # noqa: B007
                if shown_rows and row in shown_rows:
                    frames.append(distribute.gather(strategy, x0))
                bar.update()
            samples = distribute.gather(strategy, x)
            yield (samples if shown_rows is None else np.stack([*frames, samples], axis=1))[: count - start]


def run_from(model: DiffusionModel, plan: Plan, x: np.ndarray, seed: int, steering: Steering) -> np.ndarray:
    """Where the plan leads from `x`, unclipped."""
    return check_finite(np.concatenate(list(generate(model, plan, len(x), seed, x, steering=steering))))


def stored_samples(
    space: Workspace, model: DiffusionModel, plan: Plan, count: int, seed: int, steering: Steering = UNSTEERED
) -> Rows:
    """uint8 samples on disk, continuing any that an interrupted job left."""

    def compute(first: int) -> Iterator[np.ndarray]:
        return map(to_pixels, generate(model, plan, count, seed, first=first, steering=steering))

    asked = [np.asarray(value).tolist() for value in steering]
    key = [model.digest(), model.config.model.precision, plan.digest(), plan.guidance, seed, asked]
    return space.rows("samples", key, (count, *model.config.data.shape), np.uint8, compute)
