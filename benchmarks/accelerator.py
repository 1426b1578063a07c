"""The training step and the sampler on a GPU or TPU.

    bin/python benchmarks/accelerator.py time [--tpu NAME]    # with TensorFlow, on this machine's devices
    bin/python benchmarks/accelerator.py write FOLDER         # with TensorFlow, on any machine
    python3 benchmarks/accelerator.py replay FOLDER           # with only JAX and PyTorch

`write` stores one GPU's step and one call of the sampler as StableHLO. `replay` runs those through JAX, beside the same
network in PyTorch. It leaves out TensorFlow's own dispatch and the input pipeline, which `time` includes.
`time` and `write` take `--config` (default cifar10) and `--set`, and use bfloat16 unless that is set otherwise.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from measuring import in_new_process, seconds

REPEATS = 5
# Larger arrays are stored as their spread alone, so that the folder stays small enough to carry.
MOST_STORED_VALUES = 20_000


def make_model(options: argparse.Namespace) -> Any:
    import ddpm

    strategy = ddpm.strategy(options.tpu)
    from ddpm.model import DiffusionModel

    config = ddpm.load_config(options.config, ["model.precision=bfloat16", *options.set])
    with strategy.scope():
        model = DiffusionModel(config)
    random = np.random.default_rng(0)  # a fresh model's near-zero layers would make the arithmetic unusually easy
    weights = {name: weight.numpy() for name, weight in model.named_weights().items()}
    model.assign_weights({name: w + 0.02 * random.standard_normal(w.shape, np.float32) for name, w in weights.items()})
    return model


def time_here(options: argparse.Namespace) -> None:
    model = make_model(options)
    import tensorflow as tf

    import ddpm
    from ddpm.data.pipeline import training_batches
    from ddpm.system import distribute
    from ddpm.training.step import TrainStep

    strategy, size, count = model.distribute_strategy, model.config.train.batch_size, options.count
    images = ddpm.prepare(np.random.default_rng(0).integers(0, 256, (size, *model.config.data.shape), np.uint8))
    batches = distribute.feed(strategy, lambda part: training_batches(images, size, 0, 0, part), size)
    step, ends = TrainStep(model), [tf.constant(end, tf.int64) for end in (1, 1 + count)]
    training = statistics.median(seconds(lambda: float(step.run(batches, *ends)[0].loss), REPEATS)) / count
    num = model.inference_batch(size) * strategy.num_replicas_in_sync
    sampling = statistics.median(seconds(lambda: ddpm.sample(model, num, "ancestral", count), REPEATS)) / count
    print(
        f"{strategy.num_replicas_in_sync} {distribute.device_kind(strategy)} replica(s), {model.config.model.precision}"
    )
    print("| Timed | Batch | Milliseconds | Images/s |\n|---|---|---|---|")
    for name, batch, secs in (("training", size, training), ("sampling", num, sampling)):
        print(f"| {name} | {batch} | {1000 * secs:.4g} | {batch / secs:.4g} |")


def write(options: argparse.Namespace) -> None:
    model = make_model(options)
    import tensorflow as tf

    from ddpm.sampling.choosing import make_plan
    from ddpm.sampling.executor import Row, executor_for, rows
    from ddpm.system import distribute
    from ddpm.training.step import Totals, TrainStep

    distribute.device_kind = lambda _: "GPU"  # so that the graphs are those that a GPU is given
    config, random, zero = model.config, np.random.default_rng(1), tf.constant(0, tf.int64)
    size, num = config.train.batch_size, model.inference_batch(config.train.batch_size)
    labels = {"labels": np.zeros(size, np.int32)} if config.model.conditional else {}
    images = random.integers(0, 256, (size, *config.data.shape), np.uint8)
    x = random.standard_normal((num, *model.codec.shape), np.float32)
    inputs = {"conditions": {name: np.resize(values, num) for name, values in labels.items()}}
    inputs["noise"] = zero, np.arange(num)
    table = Row(*rows(make_plan(model, "ancestral")))
    programs = {
        "sampling": (executor_for(model).take_row, (table, zero, x, 0 * x[:, None], inputs)),
        "training": (TrainStep(model).take, (images, labels, zero + 1, Totals(), zero)),
    }
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, (function, arguments) in programs.items():
        tensors = tf.nest.map_structure(tf.convert_to_tensor, arguments)
        store(options.folder / name, function, tensors)
    settings = {"model": config.model.model_dump(), "data": config.data.settled.model_dump()}
    settings["model"] |= {"level_widths": config.model.level_widths, "groups": config.model.norm_groups}
    settings |= {"batch": {"training": size, "sampling": num}, "parameters": model.count_params()}
    (options.folder / "settings.json").write_text(json.dumps(settings))


def store(path: Path, function: Callable, arguments: Any) -> None:
    """The program, its arguments and, if those could be stored whole, what TensorFlow makes of them."""
    import tensorflow as tf

    path.with_suffix(".mlir").write_text(function.experimental_get_compiler_ir(*arguments)(stage="stablehlo"))
    graph = function.get_concrete_function(*arguments)
    variables = {id(variable.handle): variable for variable in graph.variables}
    captured = [variables.get(id(tensor), tensor) for tensor in graph.captured_inputs]
    values = [np.asarray(value.numpy()) for value in (*tf.nest.flatten(arguments), *captured)]
    arrays = {f"{i}": v if v.size <= MOST_STORED_VALUES else np.float32(v.std()) for i, v in enumerate(values)}
    if all(value.size <= MOST_STORED_VALUES for value in values):
        # The losses or the next x, twice, as the second call sees the weights that the first has changed.
        arrays["expected"] = np.stack([tf.nest.flatten(function(*arguments))[1] for _ in range(2)])
    np.savez_compressed(path.with_suffix(".npz"), results=len(graph.outputs), **arrays)


def replay(options: argparse.Namespace) -> None:
    """Each side has a process of its own, as JAX takes most of a GPU's memory."""
    batches = json.loads((options.folder / "settings.json").read_text())["batch"]
    print("| Timed | Batch | ddpm through JAX, ms | PyTorch, ms | Ratio | Devices |\n|---|---|---|---|---|---|")
    for task, batch in batches.items():
        scripts = [str(Path(__file__).with_name(f"{side}.py")) for side in ("jax_replay", "torch_unet")]
        ours, peer = (in_new_process(script, options.folder, task, options.count, REPEATS) for script in scripts)
        own, theirs = (1000 * statistics.median(side["secs"]) / options.count for side in (ours, peer))
        print(f"| {task} | {batch} | {own:.4g} | {theirs:.4g} | {theirs / own:.2f}x | {ours['on']}; {peer['on']} |")


if __name__ == "__main__":
    modes = {"time": time_here, "write": write, "replay": replay}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("accelerator"))
    parser.add_argument("--config", default="cifar10")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--tpu")
    parser.add_argument("--count", type=int, default=50, help="steps or calls in each timing")
    chosen = parser.parse_args()
    modes[chosen.mode](chosen)
