"""Applies a PEFT LoRA adapter to the tensors of its base model."""

from collections.abc import Callable
import functools
import math
import pathlib
import re
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.system import hub

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
_UNSUPPORTED = (
  "use_dora",
  "rank_pattern",
  "alpha_pattern",
  "fan_in_fan_out",
  "alora_invocation_tokens",
  "layer_replication",
)


def find_base(adapter: pathlib.Path, given: Any) -> places.Place:
  """Returns the model that the user gave, else the one the adapter names."""
  config = tensors.read_json(adapter / CONFIG)
  named = given or config.get("base_model_name_or_path")
  if not given and config.get("revision") and hub.is_id(named or ""):
    named = f"{named}@{config['revision']}"
  place = places.find(named, "base_checkpoint") if named else None
  if place is None or not (place.folder / "config.json").is_file():
    raise errors.UserError(
      f"{adapter} is an unmerged adapter for {named}, which is not here. Name "
      f"that model's folder or hub id as {errors.option('base_checkpoint')}."
    )
  return place


def merged(
  base: tensors.Tensors,
  folder: pathlib.Path,
  rename: Callable[[tensors.Tensors], tensors.Tensors] = dict,
) -> tensors.Tensors:
  """Returns tensors that add the adapter, in float32, as they are read.

  Args:
    base: The base model's tensors.
    folder: The adapter's.
    rename: Gives both models' tensors one spelling, which the result has too.
  """
  config = tensors.read_json(folder / CONFIG)
  used = [key for key in _UNSUPPORTED if config.get(key)]
  if (kind := config.get("peft_type", "LORA")) != "LORA":
    used.append(str(kind))
  if used or not {"r", "lora_alpha"} <= config.keys():
    raise errors.UserError(
      f"{folder / CONFIG} is not plain LoRA ({', '.join(used) or 'no rank'}). "
      "Merge the adapter with PEFT, and name the merged folder."
    )
  rank = config["r"]
  scale = config["lora_alpha"] / (
    math.sqrt(rank) if config.get("use_rslora") else rank
  )
  stored = tensors.in_file(folder / WEIGHTS)
  adapter = rename(
    {name.removeprefix(_PREFIX): stored[name] for name in stored}
  )
  base = rename(base)
  result = dict(base)
  for name, tensor in adapter.items():
    if name in base and base[name].shape == tensor.shape:
      result[name] = tensor  # One of `modules_to_save`, which is trained whole.
      continue
    module = match[1] if (match := _FACTOR.fullmatch(name)) else ""
    weight = base.get(f"{module}.weight")
    a, b = (adapter.get(f"{module}.lora_{side}.weight") for side in "AB")
    if not (weight and a and b and fits(weight, a, b, rank)):
      raise errors.UserError(
        f"{tensor.name} in {folder / WEIGHTS} lacks its partner or fits no "
        f"weight of the base model. Check {errors.option('base_checkpoint')}."
      )
    result[f"{module}.weight"] = with_factors(weight, a, b, scale)
  return result


def fits(
  weight: tensors.Tensor, a: tensors.Tensor, b: tensors.Tensor, rank: int
) -> bool:
  """Returns whether LoRA's factors fit a matrix, or a convolution's kernel."""
  if len(weight.shape) < 2:
    return False
  outputs, inputs, *window = weight.shape
  return (a.shape, b.shape) == (
    (rank, inputs, *window),
    (outputs, rank, *[1] * len(window)),
  )


def with_factors(
  weight: tensors.Tensor, a: tensors.Tensor, b: tensors.Tensor, scale: float
) -> tensors.Tensor:
  """Returns a weight that adds the product of two factors as it is read."""
  return weight._replace(read=functools.partial(_add, weight, a, b, scale))


def _add(
  weight: tensors.Tensor, a: tensors.Tensor, b: tensors.Tensor, scale: float
) -> np.ndarray:
  base, down, up = (
    tensor.read().astype(np.float32) for tensor in (weight, a, b)
  )
  product = up.reshape(len(up), -1) @ down.reshape(len(down), -1)
  return base + scale * product.reshape(base.shape)
