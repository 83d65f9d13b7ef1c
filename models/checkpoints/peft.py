"""Applies a PEFT LoRA adapter to the tensors of its base model."""

import functools
import math
import pathlib
import re

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models.checkpoints import tensors

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out")


def merged(base: tensors.Tensors, folder: pathlib.Path) -> tensors.Tensors:
  """Returns tensors that add the adapter, in float32, as they are read."""
  config = tensors.read_json(folder / CONFIG)
  used = [key for key in _UNSUPPORTED if config.get(key)]
  if used or not {"r", "lora_alpha"} <= config.keys():
    raise errors.UserError(
      f"{folder / CONFIG} is not plain LoRA ({', '.join(used) or 'no rank'}). "
      "Merge the adapter with PEFT, and name the merged folder."
    )
  rank = config["r"]
  scale = config["lora_alpha"] / (
    math.sqrt(rank) if config.get("use_rslora") else rank
  )
  adapter, result = tensors.in_file(folder / WEIGHTS), dict(base)
  for name in adapter:
    match = _NAME.fullmatch(name)
    weight = base.get(f"{match[1]}.weight") if match else None
    a, b = (
      adapter.get(re.sub(r"lora_[AB]", f"lora_{side}", name)) for side in "AB"
    )
    if (
      not (weight and a and b)
      or a.shape != (rank, *weight.shape[1:])
      or b.shape != (weight.shape[0], rank)
    ):
      raise errors.UserError(
        f"{name} in {folder / WEIGHTS} lacks its partner or fits no weight of "
        f"the base model. Check {errors.option('base_checkpoint')}."
      )
    read = functools.partial(_add, weight, a, b, scale)
    result[weight.name] = weight._replace(read=read)
  return result


def _add(
  weight: tensors.Tensor, a: tensors.Tensor, b: tensors.Tensor, scale: float
) -> np.ndarray:
  base, down, up = (
    tensor.read().astype(np.float32) for tensor in (weight, a, b)
  )
  return base + scale * (up @ down)
