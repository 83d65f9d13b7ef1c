"""Writes what `torch.save` would, for tests that run without PyTorch."""

import io
import pickle
import sys
import types
from unittest import mock
import zipfile

import numpy as np

_STORAGES = {"float32": "FloatStorage", "bfloat16": "BFloat16Storage"}


def _rebuild_tensor_v2(*_):
  """Is only named in the file."""


_rebuild_tensor_v2.__module__ = "torch._utils"


def save(tree, file):
  """Saves nested dictionaries of NumPy arrays."""
  torch, utils = types.ModuleType("torch"), types.ModuleType("torch._utils")
  utils._rebuild_tensor_v2 = _rebuild_tensor_v2
  for name in _STORAGES.values():
    setattr(torch, name, type(name, (), {"__module__": "torch"}))
  storages = []

  class Pickler(pickle.Pickler):
    def persistent_id(self, it):
      if isinstance(it, types.SimpleNamespace):
        storages.append(it.array)
        kind = getattr(torch, _STORAGES[it.array.dtype.name])
        return "storage", kind, str(len(storages) - 1), "cpu", it.array.size
      return None

    def reducer_override(self, it):
      if not isinstance(it, np.ndarray):
        return NotImplemented
      it = np.ascontiguousarray(it)
      strides = tuple(stride // it.itemsize for stride in it.strides)
      storage = types.SimpleNamespace(array=it)
      return _rebuild_tensor_v2, (storage, 0, it.shape, strides, False, {})

  index = io.BytesIO()
  with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utils}):
    Pickler(index, 2).dump(tree)
  file.parent.mkdir(parents=True, exist_ok=True)
  with zipfile.ZipFile(file, "w") as archive:
    archive.writestr("archive/data.pkl", index.getvalue())
    for key, array in enumerate(storages):
      archive.writestr(f"archive/data/{key}", array.tobytes())
