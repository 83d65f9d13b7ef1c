"""FiLM: the prompt scales and shifts the features in OFT's vision towers."""

import functools
import re

from flax import nnx
import jax

from vlatrace_jax import errors
from vlatrace_jax.models import layers
from vlatrace_jax.models import vit
from vlatrace_jax.models.checkpoints import layout as layout_lib
from vlatrace_jax.models.checkpoints import peft
from vlatrace_jax.models.checkpoints import tensors

SIDE_FILE = "vision_backbone"
NOTE = (
  "This model has FiLM, which carries the instruction into its vision towers, "
  "where no attention knockout reaches. Join no_film to a condition to close "
  "that path too"
)

# The side file holds the towers inside the wrappers of FiLM and of PEFT.
_SPELLINGS = (
  (r"^module\.", ""),
  (r"\.block\.", "."),
  (r"\.base_layer\.", "."),
  (r"\.(lora_[AB])\.default\.", r".\1."),
)
_LORA_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
_MOST_LORA_ALPHA = 16  # OFT takes the lesser of this and the rank.


class Film(nnx.Module):
  """One tower's projections of the prompt, stacked over its layers."""

  def __init__(self, tower: vit.Config, prompt_width: int, *, rngs: nnx.Rngs):
    dense = functools.partial(
      layers.Dense, (prompt_width,), (tower.width,), stack=(tower.depth,)
    )
    self.gamma, self.beta = dense(rngs=rngs), dense(rngs=rngs)

  def __call__(self, prompt: jax.Array) -> vit.Modulation:
    """Takes the mean of the prompt's embeddings, `[width]`."""
    return jax.lax.map(
      lambda layer: (1 + layer.gamma(prompt), layer.beta(prompt)), self
    )


def add_to_layout(
  layout: layout_lib.Layout, target: str, tower: str, depth: int
) -> None:
  """Says which tensors of a tower fill its `Film`."""
  for layer in range(depth):
    layout.dense(f"{target}/gamma", f"{tower}.blocks.{layer}.scale", layer)
    layout.dense(f"{target}/beta", f"{tower}.blocks.{layer}.shift", layer)


def with_towers(
  stored: tensors.Tensors, side_file: tensors.Tensors
) -> tensors.Tensors:
  """Replaces a checkpoint's towers with those of its side file, as OFT does.

  Args:
    stored: The checkpoint's tensors, whose towers lack FiLM.
    side_file: Those of `SIDE_FILE`, in which LoRA is not merged.

  Returns:
    The tensors to load.
  """
  towers = tensors.renamed(side_file, _SPELLINGS)
  modules = {match[1] for match in map(_LORA_FACTOR.fullmatch, towers) if match}
  for module in modules:
    weight = towers.get(f"{module}.weight")
    a, b = (towers.pop(f"{module}.lora_{side}.weight", None) for side in "AB")
    if not (weight and a and b and peft.fits(weight, a, b, rank=a.shape[0])):
      raise errors.UserError(
        f"In the {SIDE_FILE} file, the LoRA factors of {module} are not a pair "
        "that fits its weight. Restore the file."
      )
    scale = min(a.shape[0], _MOST_LORA_ALPHA) / a.shape[0]
    towers[f"{module}.weight"] = peft.with_factors(weight, a, b, scale)
  others = {
    name: tensor
    for name, tensor in stored.items()
    if not name.startswith(f"{SIDE_FILE}.")
  }
  return others | towers
