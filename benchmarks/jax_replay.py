"""Times a program from `accelerator.py write` through JAX. Arguments: FOLDER TASK COUNT REPEATS."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir
from measuring import seconds

DTYPES = {"f32": np.float32, "i32": np.int32, "i64": np.int64, "ui8": np.uint8}


def load(text: str, own_results: int) -> tuple[Callable, list[Any], dict[int, int]]:
    """The program as a JAX function, its arguments' types, and the result that replaces each variable among them."""

    def types(values: Any) -> list[Any]:
        return [jax.core.ShapedArray(tuple(value.shape), DTYPES[str(value.element_type)]) for value in values]

    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(text)
        main = mlir.ir.SymbolTable(module.operation)["main"]
        arguments, results = types(main.type.inputs), types(main.type.results)
    # After the function's own results come the new values of its variables, which are its last arguments.
    updated = {len(arguments) - 1 - back: len(results) - 1 - back for back in range(len(results) - own_results)}
    assert all(arguments[place] == results[result] for place, result in updated.items())

    def lower(context: Any, *values: Any) -> Any:
        program, outer = mlir.ir.Module.parse(text), context.module_context
        name = mlir.merge_mlir_modules(outer.module, "replayed", program, dst_symtab=outer.symbol_table)
        called = outer.symbol_table[name].type.results
        return mlir.ir.Operation.create(
            "func.call", called, values, {"callee": mlir.ir.FlatSymbolRefAttr.get(name)}
        ).results

    primitive = Primitive("replayed")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: results)
    mlir.register_lowering(primitive, lower)
    return primitive.bind, arguments, updated


def main(folder: Path, task: str, count: int, repeats: int) -> None:
    jax.config.update("jax_enable_x64", True)
    stored, random = np.load(folder / f"{task}.npz"), np.random.default_rng(0)
    program, types, updated = load((folder / f"{task}.mlir").read_text(), int(stored["results"]))

    def argument(place: int, kind: Any) -> Any:
        value = stored[str(place)]
        value = value if value.shape == kind.shape else value * random.standard_normal(kind.shape, np.float32)
        return jax.device_put((value if kind.dtype == np.float32 else np.abs(value)).astype(kind.dtype))

    values = [argument(place, kind) for place, kind in enumerate(types)]
    call = jax.jit(program, donate_argnums=tuple(updated))  # variables are updated in place, as in TensorFlow

    def advance(count: int) -> np.ndarray:
        for _ in range(count):
            results = call(*values)
            for place, result in updated.items():
                values[place] = results[result]
        return np.asarray(results[1])

    first = advance(1)
    assert np.isfinite(first).all() and first.any(), "the program's result is not finite, or it skipped its step"
    if "expected" in stored:
        np.testing.assert_allclose([first, advance(1)], stored["expected"], atol=0.02 * np.abs(first).max())
    device = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}" + ", checked" * ("expected" in stored)
    print(json.dumps({"secs": seconds(lambda: advance(count), repeats), "on": device}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
