"""The network call and the training step, beside channels-last diffusers, in float32.

    DDPM_EXTRAS=peer bin/python benchmarks/network.py [CASE ...]

Our forward pass is a whole row of the sampler. Both training steps draw noise, apply dropout,
clip the gradient, run Adam and update a moving average.
"""

import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from measuring import describe_machine, in_new_process, seconds

import ddpm

ROUNDS = 2
# 1.06M parameters.
SMALL_NETWORK = {
    "model.width": 32,
    "model.multipliers": [1, 2, 2],
    "model.blocks": 1,
    "model.attention_levels": [],
    "model.dropout": 0,
}
PLAIN_ADAM = {"train.optimizer": "adam", "train.weight_decay": 0}
# name: (preset, what is timed, batch size, timed calls a round)
CASES = {
    "forward": ("cifar10", "forward", 16, 8),
    "forward_1": ("cifar10", "forward", 1, 30),
    "forward_256px": ("celebahq256", "forward", 1, 2),
    "training_small": ("quickstart", "training", 16, 100),
    "training": ("cifar10", "training", 16, 5),
}


def ours(config: ddpm.Config, task: str) -> Callable[[], Any]:
    strategy = ddpm.strategy()
    import tensorflow as tf

    from ddpm.model import DiffusionModel
    from ddpm.sampling.choosing import make_plan
    from ddpm.sampling.executor import Job, executor_for
    from ddpm.training.step import TrainStep

    with strategy.scope():
        model = DiffusionModel(config)
    for weight in model.weights:  # a fresh model's near-zero layers would time the CPU's slow subnormal numbers
        weight.assign_add(tf.random.normal(weight.shape, stddev=0.01))
    shape = (config.train.batch_size, *config.data.shape)
    if task == "forward":
        executor, plan = executor_for(model), make_plan(model, "ancestral")
        calls = executor.run(Job(plan, shape[0]), np.arange(shape[0]))
        return lambda: (next(calls)[1].numpy(), model)  # an executor does not keep its model alive
    images = tf.cast(tf.random.uniform(shape, 0, 256), tf.uint8)
    step, batches = (
        TrainStep(model),
        iter(tf.data.Dataset.from_tensors((images, {})).repeat()),
    )
    return lambda: float(step.run(batches, tf.constant(1, tf.int64), tf.constant(2, tf.int64))[0].loss)


def peer_unet(config: ddpm.Config) -> Any:
    """The same architecture in diffusers."""
    import diffusers
    import torch

    attention = ["Attn" * (level in config.model.attention_levels) for level in range(len(config.model.multipliers))]
    unet = diffusers.UNet2DModel(
        config.data.image_size,
        config.data.channels,
        config.data.channels,
        block_out_channels=config.model.level_widths,
        layers_per_block=config.model.blocks,
        down_block_types=[f"{kind}DownBlock2D" for kind in attention],
        up_block_types=[f"{kind}UpBlock2D" for kind in reversed(attention)],
        attention_head_dim=config.model.head_channels,
        norm_num_groups=config.model.norm_groups,
        dropout=config.model.dropout,
    )
    return unet.to(memory_format=torch.channels_last)


def peer(config: ddpm.Config, task: str) -> Callable[[], Any]:
    import diffusers
    import torch

    unet, batch = peer_unet(config), config.train.batch_size
    x = torch.randn(batch, *config.data.shape).permute(0, 3, 1, 2)
    if task == "forward":
        unet.eval()
        return torch.inference_mode()(lambda: unet(x, torch.arange(batch)))
    scheduler, ema = diffusers.DDPMScheduler(), diffusers.EMAModel(unet.parameters(), foreach=True)
    optimizer = torch.optim.Adam(unet.parameters(), 1e-6, fused=True)

    def step() -> None:
        noise, t = torch.randn_like(x), torch.randint(1000, (batch,))
        torch.nn.functional.mse_loss(unet(scheduler.add_noise(x, noise, t), t).sample, noise).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(unet.parameters())

    return step


def main(cases: list[str]) -> None:
    print(describe_machine("tensorflow", "torch", "diffusers"))
    print("| Case | ddpm, images/s | diffusers, images/s | Ratio |\n|---|---|---|---|")
    for case in cases:
        times: dict[str, list[float]] = {"ours": [], "peer": []}
        for side in [*times] * ROUNDS:
            times[side] += in_new_process(__file__, "--side", side, case)
        own, theirs = (CASES[case][2] / statistics.median(side) for side in times.values())
        print(f"| {case} | {own:.3g} | {theirs:.3g} | {own / theirs:.2f}x |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        preset, task, batch_size, repeats = CASES[sys.argv[3]]
        settings = ddpm.load_config(preset, {"train.batch_size": batch_size} | PLAIN_ADAM)
        print(json.dumps(seconds({"ours": ours, "peer": peer}[sys.argv[2]](settings, task), repeats)))
    else:
        main(sys.argv[1:] or list(CASES))
