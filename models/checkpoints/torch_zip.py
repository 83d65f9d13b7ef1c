"""Reads what `torch.save` wrote, without PyTorch and without running code."""

import collections
import functools
import io
import pathlib
import pickle
from typing import Any, NamedTuple
import zipfile

import ml_dtypes
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models.checkpoints import tensors

_DTYPES = {
  "FloatStorage": np.float32,
  "DoubleStorage": np.float64,
  "HalfStorage": np.float16,
  "BFloat16Storage": ml_dtypes.bfloat16,
  "LongStorage": np.int64,
}
# What a damaged archive can raise.
_DAMAGE = (
  zipfile.BadZipFile,
  pickle.UnpicklingError,
  EOFError,
  ValueError,
  KeyError,
  TypeError,
  IndexError,
  AttributeError,
)


class _View(NamedTuple):
  """Where a tensor's values lie in the archive."""

  dtype: str
  key: str
  offset: int
  shape: tuple[int, ...]
  strides: tuple[int, ...]


def _view(
  storage: Any, offset: int, shape: Any, strides: Any, *_: Any
) -> _View:
  return _View(storage[0], storage[1], offset, tuple(shape), tuple(strides))


class _Unpickler(pickle.Unpickler):
  def find_class(self, module: str, name: str) -> Any:
    if (module, name) == ("collections", "OrderedDict"):
      return collections.OrderedDict
    if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
      return _view
    if module == "torch" and name in _DTYPES:
      return name
    raise pickle.UnpicklingError(f"it asks to run {module}.{name}")

  def persistent_load(self, pid: Any) -> tuple[str, str]:
    _, dtype, key, *_ = pid
    return dtype, key


def in_file(file: pathlib.Path) -> tensors.Tensors:
  """Lists a state dictionary. Nested keys are joined with dots."""
  found: tensors.Tensors = {}

  def collect(node: Any, name: str) -> None:
    if isinstance(node, _View):
      read = functools.partial(_read, file, f"{root}data/{node.key}", node)
      found[name] = tensors.Tensor(name, node.shape, read)
    elif isinstance(node, dict):
      for key, child in node.items():
        collect(child, f"{name}.{key}" if name else str(key))

  try:
    with zipfile.ZipFile(file) as archive:
      (index,) = [
        name for name in archive.namelist() if name.endswith("/data.pkl")
      ]
      root = index.removesuffix("data.pkl")
      collect(_Unpickler(io.BytesIO(archive.read(index))).load(), "")
  except _DAMAGE as error:
    raise _damaged(file, error) from None
  return found


def _read(file: pathlib.Path, member: str, view: _View) -> np.ndarray:
  try:
    dtype = np.dtype(_DTYPES[view.dtype])
    with zipfile.ZipFile(file) as archive:
      content = archive.read(member)
    # NumPy checks that the view stays inside the buffer.
    return np.ndarray(
      view.shape,
      dtype,
      content,
      view.offset * dtype.itemsize,
      tuple(stride * dtype.itemsize for stride in view.strides),
    )
  except _DAMAGE as error:
    raise _damaged(file, error) from None


def _damaged(file: pathlib.Path, error: Exception) -> errors.UserError:
  return errors.UserError(
    f"{file} is not a whole PyTorch state dictionary: {error}. Download it "
    "again, or save only its tensors."
  )
