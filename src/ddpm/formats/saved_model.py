"""A model and one plan as a TensorFlow SavedModel, from a seed to images. See docs/export.md."""

import json
import os
from typing import Any

import tensorflow as tf

from ddpm.io import files
from ddpm.model import DiffusionModel
from ddpm.sampling.choosing import make_plan
from ddpm.sampling.executor import Row, apply_row, noise, rows
from ddpm.sampling.guidance import guided
from ddpm.system.randomness import Purpose
from ddpm.system.runtime import quiet_logging

FILES = ("assets.extra/ddpm.json", "saved_model.pb", "fingerprint.pb", "variables/variables.*")
SIGNATURE = b'"_exported_by": "ddpm"'


def write(path: str, source: DiffusionModel, **sampler: Any) -> None:
    plan, model = make_plan(source, **sampler), source.fresh_copy()  # outside any strategy, so its variables are plain
    model.assign_weights({name: weight.numpy() for name, weight in source.named_weights().items()})
    shape, classes = model.codec.shape, model.config.model.classes
    table = Row(*map(tf.constant, rows(plan)))
    batch_size = model.inference_batch(1, plan.guidance, "CPU")

    def draw_batch(seed: tf.Tensor, examples: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        denoise = guided(model, {"labels": labels} if classes else {}, None if plan.guidance == 1 else plan.guidance)

        def advance(i: tf.Tensor, x: tf.Tensor, past: tf.Tensor) -> tuple[tf.Tensor, ...]:
            fresh = noise(Purpose.SAMPLING_NOISE, seed, i, examples, shape) if plan.noise_coefficients.any() else None
            return i + 1, *apply_row(denoise, table.at(i), x, past, fresh)

        x = noise(Purpose.STARTING_NOISE, seed, 0, examples, shape)
        past = tf.stack([tf.zeros_like(x)] * table.x0_coefficients.shape[1], axis=1)
        x = tf.while_loop(lambda i, *_: i < len(plan), advance, (0, x, past), parallel_iterations=1)[1]
        return model.codec.decode(tf.debugging.check_numerics(x, "The model produced non-finite pixels"))

    @tf.function(autograph=False)
    def draw(seed: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """A batch at a time, so that memory does not grow with the count."""
        count = tf.size(labels)

        def add_batch(i: tf.Tensor, batches: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            examples = tf.range(i * batch_size, tf.minimum((i + 1) * batch_size, count))
            return i + 1, batches.write(i, draw_batch(seed, examples, tf.gather(labels, examples)))

        empty = tf.TensorArray(
            model.codec.values.dtype,
            -(-count // batch_size),
            element_shape=[None, *model.config.data.shape],
            infer_shape=False,
        )
        _, batches = tf.while_loop(lambda i, _: i * batch_size < count, add_batch, (0, empty), parallel_iterations=1)
        return batches.concat()

    def sample(seed: tf.Tensor, num: tf.Tensor) -> tf.Tensor:
        return draw(seed, tf.range(num) % max(len(classes), 1))

    def sample_classes(seed: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        valid = tf.reduce_all((labels >= 0) & (labels < len(classes)))
        with tf.control_dependencies([tf.Assert(valid, [f"A label must be from 0 to {len(classes) - 1}"])]):
            return draw(seed, tf.identity(labels))

    module, seed = tf.Module(), tf.TensorSpec([], tf.int64, "seed")
    module.weights = [variable.value for variable in model.network.variables]
    module.sample = tf.function(sample, [seed, tf.TensorSpec([], tf.int32, "num")], autograph=False)
    signatures = {"serving_default": module.sample}
    if classes:
        module.classes = tf.Variable(classes, trainable=False)
        module.sample_classes = tf.function(
            sample_classes, [seed, tf.TensorSpec([None], tf.int32, "labels")], autograph=False
        )
        signatures["sample_classes"] = module.sample_classes
    files.make_folder(path)
    with quiet_logging():
        tf.saved_model.save(module, path, signatures)
    notes = {"_exported_by": "ddpm", "sampler": plan.name, "steps": len(plan), "guidance": plan.guidance}
    files.write(os.path.join(path, FILES[0]), json.dumps(notes).encode())
