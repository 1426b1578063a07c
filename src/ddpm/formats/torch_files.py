"""PyTorch weight files as float32 NumPy arrays, without PyTorch."""

import collections
import pickle
import zipfile
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from ddpm.errors import UserError, first_line
from ddpm.io import files

SAFETENSORS_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
STORAGE_TYPES = {"FloatStorage": "F32", "HalfStorage": "F16", "BFloat16Storage": "BF16", "DoubleStorage": "F64"}


def read(path: str) -> dict[str, np.ndarray]:
    try:
        arrays = _read_safetensors(path) if path.endswith(".safetensors") else _read_pickle(path)
        return {name: array.astype(np.float32, copy=False) for name, array in arrays.items()}
    except (safetensors.SafetensorError, zipfile.BadZipFile, pickle.UnpicklingError, KeyError, ValueError) as error:
        raise UserError(f"Can't read the weights in {path} ({first_line(error)}). Get a fresh copy.") from None


def _read_safetensors(path: str) -> dict[str, np.ndarray]:
    return {
        name: np.frombuffer(tensor["data"], SAFETENSORS_TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(files.read(path))
    }


def _read_pickle(path: str) -> dict[str, np.ndarray]:
    """`torch.save`'s zip, in which several of the paper's models are published. No code in it is run."""
    with files.opened(path) as file, zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].split("/")[0]

        class WeightsOnly(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if module == "torch" and name in STORAGE_TYPES:
                    return STORAGE_TYPES[name]
                if (module, name) == ("collections", "OrderedDict"):
                    return collections.OrderedDict
                if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
                    return _view
                raise pickle.UnpicklingError(f"it holds {module}.{name}, not only weights")

            def persistent_load(self, saved: tuple) -> np.ndarray:
                return np.frombuffer(archive.read(f"{root}/data/{saved[2]}"), SAFETENSORS_TYPES[saved[1]])

        with archive.open(f"{root}/data.pkl") as member:
            return WeightsOnly(member).load()


def _view(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> np.ndarray:
    """Unlike `as_strided`, the constructor checks that the view stays inside its storage."""
    size = storage.itemsize
    return np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * size, [size * step for step in strides])
