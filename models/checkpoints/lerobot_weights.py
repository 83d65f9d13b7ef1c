"""Finds a lerobot policy's tensors, whether whole or as a LoRA adapter."""

from collections.abc import Callable

from vlatrace_jax import errors
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import peft
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors

_SHARDS = "model*.safetensors"


def find(
  place: places.Place,
  options: options_lib.Options,
  rename: Callable[[tensors.Tensors], tensors.Tensors],
) -> tuple[tensors.Tensors, dict[str, str]]:
  """Lists the tensors, which add any adapter to its base as they are read.

  Args:
    place: The checkpoint.
    options: `base_checkpoint` is followed.
    rename: Gives tensors the family's one spelling. It sees the adapter's too.

  Returns:
    The renamed tensors, and for an adapter its base's entry of `origins`.
  """
  folder = place.fetch(_SHARDS, peft.WEIGHTS)
  uses_peft = tensors.read_json(folder / "config.json").get("use_peft")
  has_adapter = (folder / peft.CONFIG).exists()
  if has_adapter and (uses_peft or not tensors.has_shards(folder)):
    base = peft.find_base(folder, options.get("base_checkpoint"))
    merged = peft.merged(tensors.in_shards(base.fetch(_SHARDS)), folder, rename)
    return merged, {"base_checkpoint": base.address}
  if options.given("base_checkpoint") and not options.shared:
    raise errors.UserError(
      f"{place.address} has no unmerged adapter; leave out "
      f"{errors.option('base_checkpoint')}."
    )
  return rename(tensors.in_shards(folder)), {}
