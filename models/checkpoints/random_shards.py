"""Random Hugging Face checkpoints, for tests and benchmarks."""

from collections.abc import Mapping
import json
import math
import pathlib

import ml_dtypes
import numpy as np
from safetensors import numpy as safetensors_numpy

from vlatrace_jax.models.checkpoints import tensors

_SHARD_BYTES = 10**9
_POOL = 2**20 + 7  # Values are repeated, since drawing billions takes minutes.


def draw(name: str, shape: tuple[int, ...], pool: np.ndarray) -> np.ndarray:
  """Returns a tensor that roughly keeps its input's scale."""
  start = sum(name.encode()) * 7919 % len(pool)
  values = np.roll(pool, -start)[: math.prod(shape)]
  if len(shape) == 1:
    values = 0.1 * values + ("norm" in name and name.endswith("weight"))
  else:
    values = values * math.prod(shape[1:]) ** -0.5
  return np.resize(values.astype(ml_dtypes.bfloat16), shape)


def write(
  folder: pathlib.Path, shapes: Mapping[str, tuple[int, ...]], seed: int = 0
) -> None:
  """Writes bfloat16 shards and their index, holding one shard at a time."""
  pool = np.random.default_rng(seed).standard_normal(_POOL, np.float32)
  shards: list[list[str]] = [[]]
  size = 0
  for name, shape in shapes.items():
    if size > _SHARD_BYTES:
      shards, size = [*shards, []], 0
    shards[-1].append(name)
    size += 2 * math.prod(shape)
  folder.mkdir(parents=True, exist_ok=True)
  places: dict[str, str] = {}
  for number, names in enumerate(shards, start=1):
    file = f"model-{number:05}-of-{len(shards):05}.safetensors"
    drawn = {name: draw(name, shapes[name], pool) for name in names}
    safetensors_numpy.save_file(drawn, folder / file)
    places |= dict.fromkeys(names, file)
  (folder / tensors.INDEX).write_text(json.dumps({"weight_map": places}))
