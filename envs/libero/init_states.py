"""Reads LIBERO's initial states without PyTorch and without running code."""

import codecs
import io
import pathlib
import pickle
from typing import Any
import zipfile

import numpy as np

from vlatrace_jax import errors

_REBUILD_ARRAY = np.empty(0).__reduce__()[0]
_ALLOWED = {
  ("numpy.core.multiarray", "_reconstruct"): _REBUILD_ARRAY,
  ("numpy._core.multiarray", "_reconstruct"): _REBUILD_ARRAY,
  ("numpy", "ndarray"): np.ndarray,
  ("numpy", "dtype"): np.dtype,
  ("_codecs", "encode"): codecs.encode,
}


class _ArrayUnpickler(pickle.Unpickler):
  def find_class(self, module: str, name: str) -> Any:
    if (module, name) not in _ALLOWED:
      raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
    return _ALLOWED[module, name]


def read(path: pathlib.Path) -> np.ndarray:
  """Returns a `.pruned_init` file's rows of time, qpos and qvel."""
  try:
    with zipfile.ZipFile(path) as archive:
      (name,) = [n for n in archive.namelist() if n.endswith("/data.pkl")]
      rows = _ArrayUnpickler(io.BytesIO(archive.read(name))).load()
    if not isinstance(rows, np.ndarray) or rows.dtype != np.float64:
      raise ValueError("it holds no array of float64")
    if rows.ndim != 2 or not np.isfinite(rows).all():
      raise ValueError("it holds no table of finite numbers")
  except (
    zipfile.BadZipFile,
    pickle.UnpicklingError,
    EOFError,
    ValueError,
  ) as error:
    raise errors.UserError(
      f"{path} is not a file of LIBERO's initial states: {error}. Restore it, "
      "or run `vlatrace download libero`."
    ) from None
  return rows
