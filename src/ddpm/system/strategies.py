"""Choosing a `tf.distribute` strategy for the devices at hand."""

import glob
import os
from typing import Any

import numpy as np
import tensorflow as tf

from ddpm.errors import UserError, first_line, option
from ddpm.system import private_tensorflow, progress
from ddpm.system.distribute import Strategy

# The second shows in a container that was not given the GPU, and the third under WSL.
NVIDIA_DEVICES = ("/dev/nvidia[0-9]*", "/proc/driver/nvidia/gpus/*", "/usr/lib/wsl/lib/libcuda.so*")


def make_strategy(
    tpu_address: str | None = None, cpu_replicas: int | None = None, cores_per_replica: int = 1
) -> Strategy:
    """The TPU if given, else the `TF_CONFIG` cluster, else every visible GPU, else the CPU."""
    if tpu_address:
        return _connect_tpu(tpu_address, cores_per_replica)
    if cpu_replicas:
        devices = _split_cpu(cpu_replicas)
        if cpu_replicas == 1:
            return tf.distribute.OneDeviceStrategy(devices[0])
        return private_tensorflow.mirrored_strategy(devices)
    _report_unusable_gpu()
    if os.environ.get("TF_CONFIG"):
        try:
            return tf.distribute.MultiWorkerMirroredStrategy()
        except (ValueError, KeyError) as error:
            raise UserError(
                f"TF_CONFIG doesn't describe a cluster ({first_line(error)}). Fix it or unset it."
            ) from None
    gpus = tf.config.get_visible_devices("GPU")
    if len(gpus) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.OneDeviceStrategy("/GPU:0" if gpus else "/CPU:0")


def _report_unusable_gpu() -> None:
    """TensorFlow's own warning is hidden with the rest of its logs."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and not tf.config.list_physical_devices("GPU") and any(map(glob.glob, NVIDIA_DEVICES)):
        progress.say(
            "This machine has an NVIDIA GPU that TensorFlow can't use, so this runs on the CPU. Install CUDA's "
            'libraries with `pip install ".[gpu]"`, or give Docker `--gpus all`. TF_CPP_MIN_LOG_LEVEL=0 shows what '
            "failed to load."
        )


def _connect_tpu(address: str, cores_per_replica: int) -> Strategy:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(address)
        tf.config.experimental_connect_to_cluster(resolver)
        topology = tf.tpu.experimental.initialize_tpu_system(resolver)
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        raise UserError(
            f"The TPU did not start ({first_line(error)}). Check that no other process holds it, and that "
            "tensorflow-tpu is the only TensorFlow installed."
        ) from None
    return tpu_strategy(resolver, topology, cores_per_replica)


def tpu_strategy(resolver: Any, topology: Any, cores_per_replica: int) -> Strategy:
    if cores_per_replica == 1:
        return tf.distribute.TPUStrategy(resolver)
    # A replica is a box in the (x, y, z, core) mesh: a chip's own cores first, then as square as can be.
    mesh, box = topology.mesh_shape, np.ones(4, np.int32)
    while box.prod() < cores_per_replica and (
        axes := [axis for axis in (3, 0, 1, 2) if mesh[axis] % (2 * box[axis]) == 0]
    ):
        box[min(axes, key=lambda axis: box[axis])] *= 2
    if box.prod() != cores_per_replica:
        raise UserError(
            f"{option.cores_per_replica} must be a power of two that divides this TPU's {mesh.prod()} cores."
        )
    replicas = int(mesh.prod()) // cores_per_replica
    assignment = tf.tpu.experimental.DeviceAssignment.build(topology, box, num_replicas=replicas)
    strategy = tf.distribute.TPUStrategy(resolver, assignment, experimental_spmd_xla_partitioning=True)
    strategy.cores_per_replica = cores_per_replica
    return strategy


def _split_cpu(count: int) -> list[str]:
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or [cpu]) < count:
        try:
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
        except RuntimeError:
            raise UserError("The CPU can't be split once TensorFlow has run. Call ddpm.strategy() first.") from None
    return [f"/CPU:{index}" for index in range(count)]
