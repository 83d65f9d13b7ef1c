"""Reads LIBERO's initial states without PyTorch and without running code."""

import codecs
import io
import pathlib
import pickle
from typing import Any
import zipfile

import numpy as np

from vlatrace_jax import errors


def _tensor(
  values: np.ndarray, offset: int, shape: Any, strides: Any, *_: Any
) -> np.ndarray:
  size = values.itemsize
  steps = tuple(size * stride for stride in strides)
  return np.ndarray(shape, values.dtype, values, size * offset, steps)


_REBUILD_ARRAY = np.empty(0).__reduce__()[0]
_ALLOWED = {
  ("numpy.core.multiarray", "_reconstruct"): _REBUILD_ARRAY,
  ("numpy._core.multiarray", "_reconstruct"): _REBUILD_ARRAY,
  ("numpy", "ndarray"): np.ndarray,
  ("numpy", "dtype"): np.dtype,
  ("_codecs", "encode"): codecs.encode,
  # Some of LIBERO-CF's files hold a tensor.
  ("torch._utils", "_rebuild_tensor_v2"): _tensor,
  ("torch", "FloatStorage"): "<f4",
  ("torch", "DoubleStorage"): "<f8",
  ("collections", "OrderedDict"): dict,
}


class _ArrayUnpickler(pickle.Unpickler):
  def __init__(self, archive: zipfile.ZipFile):
    (name,) = [
      name for name in archive.namelist() if name.endswith("/data.pkl")
    ]
    super().__init__(io.BytesIO(archive.read(name)))
    self._archive, self._storages = archive, name.removesuffix(".pkl")

  def persistent_load(self, pid: Any) -> np.ndarray:
    _, dtype, key, *_ = pid
    content = self._archive.read(f"{self._storages}/{key}")
    return np.frombuffer(content, dtype).astype(np.float64)

  def find_class(self, module: str, name: str) -> Any:
    if (module, name) not in _ALLOWED:
      raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
    return _ALLOWED[module, name]


def read(path: pathlib.Path) -> np.ndarray:
  """Returns a `.pruned_init` file's rows of time, qpos and qvel."""
  if not path.is_file():
    raise errors.UserError(f"{path} is missing. Restore it.")
  try:
    if path.suffix == ".npz":  # As some copies of LIBERO-PRO have them.
      with np.load(path) as arrays:
        rows = arrays["states"]
    else:
      with zipfile.ZipFile(path) as archive:
        rows = _ArrayUnpickler(archive).load()
    if not isinstance(rows, np.ndarray) or rows.dtype != np.float64:
      raise ValueError("it holds no array of float64")
    if rows.ndim == 1:  # LIBERO-Plus's layouts have one state each.
      rows = rows.reshape(min(1, rows.size), rows.size)
    if rows.ndim != 2 or not np.isfinite(rows).all():
      raise ValueError("it holds no table of finite numbers")
  except (
    zipfile.BadZipFile,
    pickle.UnpicklingError,
    EOFError,
    KeyError,
    TypeError,
    ValueError,
  ) as error:
    raise errors.UserError(
      f"{path} is not a file of LIBERO's initial states: {error}. Restore it, "
      "or run `vlatrace download libero`."
    ) from None
  return rows
