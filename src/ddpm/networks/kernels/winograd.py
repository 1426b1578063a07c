"""3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray 2016): a quarter of the multiplications.

Each 6x6 input tile and each kernel is mapped to 36 numbers whose products give a 4x4 output tile, so the
convolution becomes 36 matrix products. Accelerators' own kernels do better; CPUs gain about twofold.
"""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from ddpm.system.private_tensorflow import is_under_xla, with_own_gradient

TILE = 4
SPAN = TILE + 2


def _transforms() -> tuple[np.ndarray, ...]:
    """Toom-Cook on five points and infinity. These points round several times less than 0, ±1, ±2."""
    points = np.array([0, 0.625, -0.625, 1.5, -1.5])

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    along_one_axis = np.linalg.inv(evaluate(SPAN)).T, evaluate(3), evaluate(TILE).T
    return tuple(np.kron(matrix, matrix).astype(np.float32) for matrix in along_one_axis)


_INPUT, _KERNEL, _OUTPUT = _transforms()


def pays_off(x: tf.Tensor, kernel: tf.Tensor, kernel_is_transformed: bool = False) -> bool:
    """Whether this runs on a CPU, with enough tiles and channels to repay the transforms."""
    if is_under_xla() or tf.config.list_logical_devices("GPU"):
        return False
    if x.dtype != tf.float32 or not x.shape.is_fully_defined():
        return False
    batch, height, width, _ = x.shape
    tiles = batch * height * width // TILE**2
    enough = 16 if kernel_is_transformed else 128
    return height % TILE == width % TILE == 0 and tiles >= enough and min(kernel.shape[2:]) >= 96


@with_own_gradient
def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """`tf.nn.conv2d(x, kernel, 1, "SAME")` for sides that are multiples of four."""
    inputs = _transform_input(x)
    y = _from_tiles(tf.matmul(inputs, transform_kernel(kernel)), x.shape)

    def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        dy = tf.ensure_shape(dy, y.shape)
        # Convolving with the mirrored kernel is faster than scattering overlapping tiles back.
        mirrored = transform_kernel(kernel, _KERNEL[:, ::-1])
        dx = _from_tiles(tf.matmul(_transform_input(dy), mirrored, transpose_b=True), x.shape)
        products = tf.matmul(inputs, _mix(_OUTPUT.T, _tiles(dy, TILE)), transpose_a=True)
        return dx, tf.reshape(_mix(_KERNEL.T, products), kernel.shape)

    return y, gradient


def fastest_convolution(x: tf.Tensor, kernel: tf.Variable, transformed: Callable | None = None) -> tf.Tensor:
    """A 3x3 convolution, by Winograd where that pays off. `transformed` gives a `transform_kernel` made earlier."""
    if not pays_off(x, kernel, transformed is not None):
        return tf.nn.conv2d(x, tf.cast(tf.convert_to_tensor(kernel), x.dtype), 1, "SAME")
    return _from_tiles(tf.matmul(_transform_input(x), transformed()), x.shape) if transformed else convolve(x, kernel)


def _mix(matrix: np.ndarray, stack: tf.Tensor) -> tf.Tensor:
    """Apply a matrix along the first axis of [n, rows, columns]."""
    mixed = tf.matmul(matrix, tf.reshape(stack, [stack.shape[0], -1]))
    return tf.reshape(mixed, [len(matrix), *stack.shape[1:]])


def transform_kernel(kernel: tf.Tensor, matrix: np.ndarray = _KERNEL) -> tf.Tensor:
    return _mix(matrix, tf.reshape(kernel, [9, *kernel.shape[2:]]))


def _transform_input(x: tf.Tensor) -> tf.Tensor:
    return _mix(_INPUT, _tiles(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), SPAN))


def _tiles(x: tf.Tensor, span: int) -> tf.Tensor:
    """[span * span, tiles, channels]: the windows of that side, one every four pixels."""
    return tf.gather(tf.reshape(x, [-1, x.shape[-1]]), _pixel_numbers(*x.shape[:3], span))


def _from_tiles(products: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    order = np.argsort(_pixel_numbers(*shape[:3], TILE), axis=None).astype(np.int32).reshape(shape[:3])
    return tf.gather(tf.reshape(_mix(_OUTPUT, products), [-1, products.shape[-1]]), order)


@functools.lru_cache(maxsize=32)
def _pixel_numbers(batch: int, height: int, width: int, span: int) -> np.ndarray:
    pixels = np.arange(batch * height * width, dtype=np.int32).reshape(batch, height, width)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (span, span), axis=(1, 2))[:, ::TILE, ::TILE]
    return np.ascontiguousarray(windows.reshape(-1, span * span).T)
