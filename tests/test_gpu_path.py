"""The graphs that a GPU is given, traced and run on the CPU."""

import collections
import gc
import resource

import numpy as np
import pytest
import tensorflow as tf
from support import final_state, gaussian_model, normal, random_images, tiny_config

import ddpm
from ddpm.data.pipeline import training_batches
from ddpm.model import DiffusionModel
from ddpm.sampling.choosing import make_plan
from ddpm.sampling.executor import Job, executor_for
from ddpm.system import distribute, strategies
from ddpm.training.step import TrainStep

BRANCHES_AND_LOOPS = {"If", "StatelessIf", "Case", "StatelessCase", "While", "StatelessWhile"}


@pytest.fixture
def as_gpu(monkeypatch):
    monkeypatch.setattr(distribute, "device_kind", lambda _: "GPU")


def called(operation, attribute):
    return operation.graph._get_function(operation.get_attr(attribute).name).graph


def count_operations(graph, compiled=False):
    """By (is it compiled, type). Arguments and the copies that mark results are no work."""
    counts = collections.Counter()
    for operation in graph.get_operations():
        if operation.type.endswith("PartitionedCall"):
            inner = called(operation, "f")
            is_cluster = "_XlaMustCompile" in operation.node_def.attr and operation.get_attr("_XlaMustCompile")
            counts[compiled, "cluster"] += bool(is_cluster)
            counts += count_operations(inner, compiled or is_cluster)
        elif operation.type not in ("Placeholder", "Identity", "NoOp"):
            counts[compiled, operation.type] += 1
    return counts


def loop_body(function):
    """Of its one loop."""
    (loop,) = (operation for operation in function.graph.get_operations() if operation.type.endswith("While"))
    # TensorFlow keeps int32 on the host, so deciding to go on never waits for the device.
    comparisons = [op for op in called(loop, "cond").get_operations() if op.type in ("Less", "Greater")]
    assert comparisons and all(op.inputs[0].dtype == tf.int32 for op in comparisons)
    return count_operations(called(loop, "body"))


def assert_one_cluster_and_no_decision(counts):
    assert counts[False, "cluster"] == 1
    assert sum(count for (compiled, _), count in counts.items() if not compiled) < 50
    assert not BRANCHES_AND_LOOPS & {kind for _, kind in counts}


def sampler_graph(model, sampler, monkeypatch):
    executor, traces = executor_for(model), []
    advance = executor.advance

    def trace_only(table, count, x, past, inputs):
        traces.append(advance.get_concrete_function(table, count, x, past, inputs))
        return x, past, x

    with monkeypatch.context() as patch:
        patch.setattr(executor, "advance", trace_only)
        list(executor.run(Job(make_plan(model, sampler), 4), np.arange(4)))
    return traces


@pytest.mark.parametrize("config", [tiny_config(), pytest.param(ddpm.load_config("cifar10"), marks=pytest.mark.slow)])
def test_a_step_and_a_samplers_call_are_each_one_cluster(config, as_gpu, monkeypatch):
    with (strategy := ddpm.strategy()).scope():
        model = DiffusionModel(config)
    images, zero = ddpm.prepare(random_images(9, config.data.shape)), tf.constant(0, tf.int64)
    size = config.train.batch_size
    batches = distribute.feed(strategy, lambda part: training_batches(images, size, 0, 0, part), size)
    counts = loop_body(TrainStep(model).run.get_concrete_function(batches, zero, zero))
    assert_one_cluster_and_no_decision(counts)
    assert counts[True, "ResourceApplyAdam"] == counts[True, "AssignSubVariableOp"] == len(model.weights)
    assert counts[False, "IteratorGetNext"] == 1

    traces = sampler_graph(model, "ancestral", monkeypatch)
    assert len(traces) == 20 and len(set(traces)) == 1  # for 1,000 calls
    assert_one_cluster_and_no_decision(counts := loop_body(traces[0]))
    assert counts[True, "Ndtri"] == 1 and traces[0].structured_outputs[1].shape[1] == 1  # no spare predictions
    assert not loop_body(sampler_graph(model, "ddim", monkeypatch)[0])[True, "Ndtri"]


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_compiled_step_gives_the_plain_ones_results(replicas, tiny_run, tiny_data, tmp_path, as_gpu, monkeypatch):
    """Its last step has no finite gradient, and must change nothing."""
    draw = TrainStep.draw

    def poisoned(self, images, labels, step):
        batch = draw(self, images, labels, step)
        return batch._replace(eps=batch.eps * tf.where(step == 6, np.nan, 1.0))

    monkeypatch.setattr(TrainStep, "draw", poisoned)
    # Dropout's masks depend on how the batch is divided, so microbatches divide it as the replicas do.
    config = tiny_config({"train.steps": 7, "train.microbatch_size": 8 // replicas})
    ddpm.train(config, tmp_path / "compiled", data=tiny_data, strategy=ddpm.strategy(cpu_replicas=replicas))
    monkeypatch.undo()
    if replicas > 1:
        ddpm.train(ddpm.load_config(config, {"train.steps": 6}), tiny_run := tmp_path / "plain", data=tiny_data)
    for group, values in final_state(tiny_run).items():
        for name in (name for name in values if name.startswith(("conv_out", "norm_out"))):
            np.testing.assert_allclose(final_state(tmp_path / "compiled")[group][name], values[name], 0.01, 1e-4)


def test_many_rows_at_once_give_the_same_samples_and_frames(monkeypatch):
    def results():
        model = gaussian_model()
        shared = ddpm.sample(model, 3, "ancestral", 120, share_until=300)
        return shared, ddpm.progression(model, 3, 7, sampler="ancestral", steps=120)

    expected = results()
    monkeypatch.setattr(distribute, "device_kind", lambda _: "GPU")
    for actual, wanted in zip(results(), expected, strict=True):
        np.testing.assert_allclose(actual.astype(int), wanted, atol=1)


def test_a_thousand_gathers_under_the_default_collectives_leave_memory_flat():
    strategy = ddpm.strategy(cpu_replicas=8)
    assert type(strategy.extended._cross_device_ops).__name__ == "CollectiveAllReduce"
    batch = normal(16, 4)
    parts = distribute.shard(strategy, batch)

    def megabytes_after(count):
        for _ in range(count):
            np.testing.assert_array_equal(distribute.gather(strategy, parts), batch)
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize() / 2**20

    gc.collect()
    assert -megabytes_after(10) + megabytes_after(1000) < 20


def test_workers_trace_their_gather_once(monkeypatch):
    strategy = ddpm.strategy(cpu_replicas=2)
    monkeypatch.setattr(distribute, "has_workers", lambda _: True)
    assert [distribute.from_all_hosts(strategy, value).tolist() for value in range(50)][-1] == [49, 49]
    assert distribute._gathering(strategy).experimental_get_tracing_count() == 1


def test_evaluation_measures_in_true_float32(small_inception, monkeypatch):
    seen, gather = set(), distribute.gather

    def watched(strategy, values):
        seen.add(tf.config.experimental.tensor_float_32_execution_enabled())
        return gather(strategy, values)

    monkeypatch.setattr(distribute, "gather", watched)
    images, model = random_images(5, seed=16), gaussian_model()
    ddpm.evaluate(model, "bpd,loss", images)
    ddpm.evaluate(samples=images, metrics="fid", reference=images[::-1], features=small_inception)
    assert seen == {False} and tf.config.experimental.tensor_float_32_execution_enabled()


def test_that_setting_reaches_xlas_products():
    def lowered():
        product = distribute.traced(lambda x: tf.nn.conv2d(x, x, 1, "SAME") @ x, jit_compile=True)
        return product.experimental_get_compiler_ir(tf.ones([2, 2, 2, 2]))("hlo")

    with distribute.full_float32():
        assert lowered().count("{highest,highest}") == 2
    assert "highest" not in lowered()


@pytest.mark.parametrize(("hidden", "said"), [(False, True), (True, False)])
def test_a_gpu_that_tensorflow_cannot_use_is_reported(hidden, said, tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(strategies, "NVIDIA_DEVICES", [f"{tmp_path}/nvidia[0-9]*"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if hidden else "0")
    strategies.make_strategy()
    assert ("runs on the CPU" in capsys.readouterr().err) == said
