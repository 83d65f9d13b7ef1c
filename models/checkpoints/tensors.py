"""The tensors of PyTorch checkpoints, listed at once and read one at a time."""

from collections.abc import Callable, Mapping, Sequence
import functools
import json
import pathlib
import re
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  # Teaches NumPy the name bfloat16.
import numpy as np
import safetensors

from vlatrace_jax import errors

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Tensor(NamedTuple):
  """A stored tensor that has not been read.

  Attributes:
    name: Its name in its file, for messages.
    shape: As stored.
    read: Returns it.
  """

  name: str
  shape: tuple[int, ...]
  read: Callable[[], np.ndarray]


Tensors = dict[str, Tensor]


def has_shards(folder: pathlib.Path) -> bool:
  """Returns whether a folder holds a Hugging Face model."""
  return (folder / SINGLE).exists() or (folder / INDEX).exists()


def in_shards(folder: pathlib.Path) -> Tensors:
  """Lists a Hugging Face model, whether it is one file or several."""
  if (folder / SINGLE).exists():
    return in_file(folder / SINGLE)
  if not (folder / INDEX).exists():
    raise errors.UserError(
      f"{folder} has neither {SINGLE} nor {INDEX}. Download its weights, or "
      "save them again with safe_serialization=True."
    )
  found: Tensors = {}
  shards = read_json(folder / INDEX).get("weight_map", {})
  for name in sorted(set(shards.values())):
    found |= in_file(folder / name)
  return found


def in_file(file: pathlib.Path) -> Tensors:
  """Lists one safetensors file."""
  try:
    with safetensors.safe_open(file, "numpy") as opened:
      names = opened.keys()
      shapes = {name: opened.get_slice(name).get_shape() for name in names}
  except (OSError, safetensors.SafetensorError) as error:
    raise errors.UserError(
      f"{file} is missing, cut short or only a Git LFS pointer ({error}). "
      "Download it again."
    ) from None
  return {
    name: Tensor(name, tuple(shape), functools.partial(_read, file, name))
    for name, shape in shapes.items()
  }


def renamed(tensors: Tensors, rules: Sequence[tuple[str, str]]) -> Tensors:
  """Applies regular expressions to the names, so that spellings become one."""
  found: Tensors = {}
  for name, tensor in tensors.items():
    for pattern, replacement in rules:
      name = re.sub(pattern, replacement, name)
    if name in found:
      raise errors.UserError(
        f"The checkpoint holds both {found[name].name} and {tensor.name}, "
        "which are two spellings of one weight. Remove one."
      )
    found[name] = tensor
  return found


def count_layers(tensors: Mapping[str, Any], prefix: str) -> int:
  """Returns one more than the highest number that follows `prefix`."""
  matches = (re.match(rf"{re.escape(prefix)}(\d+)\.", name) for name in tensors)
  return max((int(match[1]) + 1 for match in matches if match), default=0)


def shape_of(tensors: Tensors, name: str, rank: int) -> tuple[int, ...]:
  """Returns a shape that sizes are taken from."""
  if name not in tensors:
    raise errors.UserError(f"The checkpoint lacks {name}, so it cannot be run.")
  tensor = tensors[name]
  if len(tensor.shape) != rank or 0 in tensor.shape:
    raise errors.UserError(
      f"The checkpoint's {tensor.name} is {tensor.shape}, and should have "
      f"{rank} axes."
    )
  return tensor.shape


def read_json(file: pathlib.Path) -> dict[str, Any]:
  """Reads a checkpoint's side file."""
  try:
    content = json.loads(file.read_bytes())
    if not isinstance(content, dict):
      raise ValueError("it holds no object")
  except (OSError, ValueError) as error:
    raise errors.UserError(
      f"{file} cannot be read ({error}). Restore it from the checkpoint."
    ) from None
  return content


def _read(file: pathlib.Path, name: str) -> np.ndarray:
  # Opened anew each time, or its mapped pages would pile up in memory.
  with safetensors.safe_open(file, "numpy") as opened:
    return opened.get_tensor(name)
