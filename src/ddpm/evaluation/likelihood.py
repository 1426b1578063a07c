"""How well a model explains real images: the bound in bits per dimension, and the training loss."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from ddpm.data.image_set import ImageSet
from ddpm.diffusion.bound import prior_term
from ddpm.diffusion.conditions import Conditions
from ddpm.diffusion.schedule import Schedule
from ddpm.errors import NumericalError
from ddpm.evaluation.mapping import map_images
from ddpm.evaluation.scores import mean_with_error
from ddpm.io.resumable import Workspace
from ddpm.model import DiffusionModel
from ddpm.sampling.executor import noise
from ddpm.system import distribute
from ddpm.system.randomness import Purpose

BOUND_CALLS = 24
LOSS_CALLS = 8


def proposal(schedule: Schedule) -> np.ndarray:
    """The probability of drawing each t > 0, roughly in proportion to its term.

    A term is the fall in log SNR times the network's error in eps, and for images that error fades as noise grows.
    """
    expected = -np.diff(schedule.log_snr) * scipy.special.expit((schedule.log_snr[1:] - 7) / 2)
    return np.append(0, 0.9 * expected / expected.sum() + 0.1 / len(expected))


def stratified(probabilities: np.ndarray, strata: int, seed: int, example: int) -> np.ndarray:
    """One timestep from each of `strata` equally likely parts of the distribution."""
    offsets = np.random.RandomState([seed, Purpose.EVALUATION_TIMESTEP, example]).random_sample(strata)
    return np.searchsorted(np.cumsum(probabilities)[:-1], (np.arange(strata) + offsets) / strata, side="right")


class Likelihood:
    def __init__(self, model: DiffusionModel) -> None:
        self.model, self.strategy = model, model.distribute_strategy

        def on_noised(function: Callable) -> Callable:
            def call(images: Any, examples: Any, t: Any, conditions: Conditions, seed: Any, number: Any) -> tf.Tensor:
                x0 = distribute.across_cores(self.strategy, model.codec.encode(images))
                return function(
                    x0, t, noise(Purpose.EVALUATION_NOISE, seed, number, examples, x0.shape[1:]), **conditions
                )

            return distribute.on_replicas(self.strategy, call)

        self.bound_step = on_noised(lambda *inputs, **told: tf.stack(model.bound_term(*inputs, **told), axis=1))
        self.loss_step = on_noised(lambda *inputs, **told: model.training_loss(*inputs, **told)[:, None])

    def loss(self, space: Workspace, images: ImageSet, conditions: Conditions, seed: int) -> dict[str, Any]:
        """The denoising loss, without dropout or flips."""
        times = functools.partial(stratified, self.model.timestep_probabilities, LOSS_CALLS, seed)
        losses = self._measure(space, "loss", self.loss_step, 1, times, images, conditions, seed)
        return dict(zip(("loss", "loss_error"), mean_with_error(losses.mean(axis=(1, 2), dtype=float)), strict=True))

    def bits_per_dim(
        self, space: Workspace, images: ImageSet, conditions: Conditions, seed: int, exact: bool
    ) -> dict[str, Any]:
        """Eq. 5, summed over every t, or without bias from the decoder's term and a few others for each image."""
        schedule, count = self.model.schedule, images.count
        exact = exact or schedule.timesteps <= BOUND_CALLS
        probabilities = proposal(schedule)
        weight = np.ones(schedule.timesteps) if exact else np.append(1, 1 / (probabilities[1:] * (BOUND_CALLS - 1)))

        def times(example: int) -> np.ndarray:
            return (
                np.arange(len(weight))
                if exact
                else np.append(0, stratified(probabilities, BOUND_CALLS - 1, seed, example))
            )

        measured = self._measure(space, "bound", self.bound_step, 2, times, images, conditions, seed)
        t = np.stack([times(example) for example in range(count)])
        terms, errors = measured[..., 0], measured[..., 1]
        prior = np.concatenate([prior_term(schedule, self.model.codec.encode(chunk)) for chunk in images.chunks()])
        bits, error = mean_with_error(prior + (terms * weight[t]).sum(axis=1))

        def total_by_t(values: np.ndarray | None) -> np.ndarray:
            return np.bincount(t.ravel(), None if values is None else values.ravel(), len(weight))

        seen = np.flatnonzero(total_by_t(None))
        rate = prior.mean() + np.append(np.cumsum((total_by_t(terms) * weight / count)[::-1])[::-1][1:], 0)
        curve = {
            "t": seen,
            "term": total_by_t(terms)[seen] / total_by_t(None)[seen],
            "x0_mse": total_by_t(errors)[seen] / total_by_t(None)[seen],
            "rate": rate[seen],  # the bits that it takes to send x_t
        }
        return {
            "bpd": bits,
            "bpd_error": error,
            "bpd_prior": float(prior.mean()),
            "bpd_decoder": float(curve["term"][0]),
            "bpd_calls": t.size,
            "bpd_by_timestep": {name: values.tolist() for name, values in curve.items()},
        }

    def _measure(
        self,
        space: Workspace,
        name: str,
        step: Callable,
        outputs: int,
        times: Callable[[int], np.ndarray],
        images: ImageSet,
        conditions: Conditions,
        seed: int,
    ) -> np.ndarray:
        """[count, calls, outputs]: `step` on each image at each of its `times`."""
        count = images.count

        def measure_batch(batch: Any, examples: Any) -> np.ndarray:
            own = np.concatenate(self.strategy.experimental_local_results(examples))
            told = {name: values[np.minimum(own, count - 1)] for name, values in conditions.items()}  # with padding
            results = []
            for number, t in enumerate(np.stack([times(example) for example in own], axis=1).astype(np.int32)):
                arguments = *distribute.shard(self.strategy, (t, told)), tf.constant(seed), tf.constant(number)
                results.append(distribute.gather(self.strategy, step(batch, examples, *arguments)))
            if not np.isfinite(results).all():
                raise NumericalError(f"The model's {name} is not finite. Try an earlier checkpoint.")
            return np.stack(results, axis=1)

        most, config = self.model.inference_batch(count), self.model.config.model_dump(mode="json", exclude={"sample"})
        compute = functools.partial(map_images, self.strategy, name.title(), measure_batch, images, count, most)
        key = [
            name,
            self.model.digest(),
            config,
            images.digest,
            [values.tolist() for values in conditions.values()],
            seed,
            distribute.best_products(self.strategy),
        ]
        rows = space.rows("measurements", key, (count, len(times(0)), outputs), np.float32, compute)
        return rows.read(range(count))
