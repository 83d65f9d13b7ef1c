"""Reads the arrays of an `.npz` file one at a time, as `orbax_store` does."""

import pathlib
from typing import Any
import zipfile

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models.checkpoints import layout
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.system import files

_HEADERS = {
  (1, 0): np.lib.format.read_array_header_1_0,
  (2, 0): np.lib.format.read_array_header_2_0,
}


class Store:
  """A file of named arrays.

  Attributes:
    place: The file.
    shapes: Each array's shape.
  """

  def __init__(self, file: pathlib.Path):
    self.place, self.shapes = file, {}
    try:
      with zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
          with archive.open(member) as opened:
            header = _HEADERS[np.lib.format.read_magic(opened)](opened)
          self.shapes[member.removesuffix(".npy")] = header[0]
    except (*files.DAMAGED_ZIP, ValueError, KeyError) as error:
      raise self._damaged(error) from None

  def read(self, name: str, dtype: Any) -> tuple[np.ndarray, bytes]:
    """Returns an array as `dtype`, and a digest of it as it is stored."""
    try:
      with np.load(self.place, allow_pickle=False) as archive:
        stored = archive[name]
    except (*files.DAMAGED_ZIP, ValueError) as error:
      raise self._damaged(error) from None
    if stored.dtype == np.dtype("V2"):  # How NumPy saves bfloat16.
      stored = stored.view("bfloat16")
    values, digest = layout.checked(
      tensors.Tensor(name, stored.shape, lambda: stored)
    )
    return values.astype(dtype), digest

  def _damaged(self, error: Exception) -> errors.UserError:
    return errors.UserError(
      f"{self.place} is truncated or damaged ({error}). Download it again."
    )
