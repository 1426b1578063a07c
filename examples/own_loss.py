"""Adds a term for edges to the usual loss, and follows the run with a callback.

bin/python examples/own_loss.py [SETTING=VALUE ...]
"""

import sys

import ddpm

ddpm.strategy()  # before TensorFlow is imported, so that ddpm can set it up

import tensorflow as tf


def with_edges(p: ddpm.Prediction):
    """Each term has a value for every example, and gets a curve of its own in TensorBoard."""
    vertical, horizontal = tf.image.image_gradients(p.predicted_x0 - p.x0)
    # Edges can only be made out where some of the image is left, so they count by alpha.
    edges = tf.reduce_mean(p.alpha * (tf.abs(vertical) + tf.abs(horizontal)), axis=[1, 2, 3])
    return ddpm.denoising_loss(p) | {"edges": 0.2 * edges}


class StopWhenGoodEnough(ddpm.Callback):
    def on_step(self, step, scalars):
        print(f"step {step}: mse {scalars['loss/mse']:.4f}, edges {scalars['loss/edges']:.4f}")
        if scalars["loss/mse"] < 0.1:
            raise ddpm.StopTraining


if __name__ == "__main__":
    settings = ["train.steps=600", "train.summary_every=100", "train.sample_every=0", *sys.argv[1:]]
    model = ddpm.train(
        "quickstart", "runs/own_loss", loss=with_edges, callbacks=[StopWhenGoodEnough()], overrides=settings
    )
    ddpm.save_samples(model, "runs/own_loss/clothes.png", 64, overwrite=True)
    print("runs/own_loss/clothes.png")
