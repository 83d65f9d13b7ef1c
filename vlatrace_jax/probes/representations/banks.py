"""Pooled states on disk, in the format of the authors' toolkit."""

from collections.abc import Mapping, Sequence
import dataclasses
import json
import pathlib
import re
from typing import Any
import zipfile

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import tokens
from vlatrace_jax.system import files
from vlatrace_jax.system import lists

FORMAT_VERSION = 1
_TEXT = tokens.TEXT - {tokens.Role.BOS}
VIEWS = {"vision": tokens.IMAGE, "text": _TEXT, "joint": tokens.IMAGE | _TEXT}

_METADATA = "__metadata__"
_ARRAY = re.compile(r"(vision|text|joint)_pooled/layer_(\d+)")
# What we store of each sample beside its id. The authors' banks have none.
_DETAILS = ("sample_digests", "prompts", "groups")


@dataclasses.dataclass(frozen=True)
class Bank:
  """What one checkpoint made of some samples.

  Attributes:
    ids: The samples' names.
    layers: The layers' numbers.
    views: Some of `VIEWS`, `[layers, samples, width]` each.
    details: For those of `_DETAILS` that are known, a value for each sample.
  """

  ids: Sequence[str]
  layers: Sequence[int]
  views: Mapping[str, np.ndarray]
  details: Mapping[str, Sequence[str]]

  @property
  def is_by_position(self) -> bool:
    """Whether its file has no ids, so that its samples go by their rows."""
    return list(self.ids) == _positions(len(self.ids))

  def of_each(self, detail: str) -> dict[str, str]:
    """Returns a detail by sample id, or nothing if the bank lacks it."""
    return dict(zip(self.ids, self.details.get(detail, ()), strict=False))

  def select(self, ids: Sequence[str]) -> "Bank":
    """Returns these samples, in this order."""
    row_of = {name: row for row, name in enumerate(self.ids)}
    rows = [row_of[name] for name in ids]
    return Bank(
      ids=list(ids),
      layers=self.layers,
      views={name: states[:, rows] for name, states in self.views.items()},
      details={
        name: [values[row] for row in rows]
        for name, values in self.details.items()
      },
    )

  def updated(self, new: "Bank") -> "Bank":
    """Returns both banks' samples, and the new one's where they have both."""
    old = self.select(sorted(set(self.ids) - set(new.ids)))
    return joined([old, new])


def joined(parts: Sequence[Bank]) -> Bank:
  """Returns the samples of some banks in turn, with the last one's views."""
  last = parts[-1]
  return Bank(
    ids=[name for part in parts for name in part.ids],
    layers=last.layers,
    views={
      name: np.concatenate([part.views[name] for part in parts], axis=1)
      for name in last.views
    },
    details={
      name: [value for part in parts for value in part.details[name]]
      for name in last.details
    },
  )


def is_bank(path: pathlib.Path) -> bool:
  """Tells a bank from a checkpoint, which may be an `.npz` too."""
  if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
    with zipfile.ZipFile(path) as archive:
      return any("_pooled" in name for name in archive.namelist())
  return path.suffix.lower() == ".json"


def write(file: pathlib.Path, bank: Bank, about: Mapping[str, Any]) -> None:
  """Publishes a bank."""
  metadata = {
    "format_version": FORMAT_VERSION,
    **about,
    "sample_ids": bank.ids,
    **bank.details,
  }
  arrays: dict[str, Any] = {
    f"{view}_pooled/layer_{layer}": states
    for view, stack in bank.views.items()
    for layer, states in zip(bank.layers, stack, strict=True)
  }
  arrays[_METADATA] = json.dumps(metadata)
  files.write_arrays(file, arrays)


def read(file: pathlib.Path) -> Bank:
  """Reads our `.npz`, or the authors' `.npz` or either of their `.json`."""
  try:
    metadata, arrays = _contents(file)
    if metadata.get("format_version", 0) > FORMAT_VERSION:
      raise ValueError("a later release wrote it, so upgrade vlatrace-jax")
    return _checked(metadata, arrays)
  except errors.UserError:
    raise
  except (
    ValueError,
    TypeError,
    AttributeError,
    OSError,
    EOFError,
    zipfile.BadZipFile,
  ) as error:
    raise errors.UserError(
      f"The bank {file} cannot be used: {error}. Restore it; one of ours is "
      "made again if you delete it."
    ) from None


def _contents(file: pathlib.Path) -> tuple[dict[str, Any], dict[str, Any]]:
  if file.suffix.lower() == ".npz":
    arrays = files.read_arrays(file)
    return json.loads(str(arrays.pop(_METADATA, "{}"))), arrays
  stored = lists.json_of(file)
  older = {
    f"{view}/layer_{layer.removeprefix('layer_')}": states
    for view, layers in stored.get("representations", {}).items()
    for layer, states in layers.items()
  }
  return stored | stored.get("metadata", {}), stored.get("arrays", older)


def _positions(count: int) -> list[str]:
  return [f"row {row:06d}" for row in range(count)]


def _checked(metadata: Mapping[str, Any], arrays: Mapping[str, Any]) -> Bank:
  if not any(map(_ARRAY.fullmatch, arrays)):  # One matrix for each view.
    arrays = {f"{name}/layer_0": states for name, states in arrays.items()}
  ids = [str(name) for name in metadata.get("sample_ids", ())]
  if len(set(ids)) != len(ids):
    raise ValueError("its sample_ids repeat")
  views: dict[str, dict[int, np.ndarray]] = {}
  for name, stored in arrays.items():
    if match := _ARRAY.fullmatch(name):
      states = np.asarray(stored, np.float32)
      ids = ids or _positions(len(states))
      if states.ndim != 2 or len(states) != len(ids):
        raise ValueError(f"{name} is {states.shape}, for {len(ids)} samples")
      if not np.isfinite(states).all():
        raise ValueError(f"{name} holds NaN or infinity")
      views.setdefault(match[1], {})[int(match[2])] = states
  layers = {tuple(sorted(by_layer)) for by_layer in views.values()}
  if len(layers) != 1:
    raise ValueError(
      "it must hold arrays such as vision_pooled or vision_pooled/layer_0, "
      "with the same layers in each view"
    )
  (numbers,) = layers
  ours = "format_version" in metadata
  return Bank(
    ids=ids,
    layers=numbers,
    views={
      view: np.stack([by_layer[number] for number in numbers])
      for view, by_layer in views.items()
    },
    details={
      name: metadata[name] for name in _DETAILS if ours and name in metadata
    },
  )
