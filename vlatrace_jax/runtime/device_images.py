"""Makes conditions' changes to images that stay on the device."""

import collections
from collections.abc import Callable, Mapping
import functools
from typing import Any

import jax
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax.interventions import base


def edit(
  edits: Mapping[int, base.DeviceEdit], images: jax.Array, instance_masks: Any
) -> jax.Array:
  """Returns every slot's images, after the edits of some slots."""
  arguments_by_slot: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
  for slot, (function, arguments) in edits.items():
    arguments_by_slot[function][slot] = arguments
  for function, by_slot in arguments_by_slot.items():
    slots = range(len(images))
    filler = next(iter(by_slot.values()))
    arguments = jax.tree.map(
      lambda *leaves: np.stack(leaves),
      *(by_slot.get(slot, filler) for slot in slots),
    )
    selected = np.isin(slots, list(by_slot))
    images = _edit_rows(function, images, instance_masks, arguments, selected)
  return images


@functools.partial(jax.jit, static_argnums=0)
def _edit_rows(function: Callable[..., jax.Array], *batch: Any) -> jax.Array:
  def edit_one(
    images: jax.Array, masks: Any, arguments: Any, selected: jax.Array
  ) -> jax.Array:
    return jax.lax.cond(
      selected, lambda: function(images, masks, arguments), lambda: images
    )

  def edit_block(*block: Any) -> jax.Array:
    if jax.default_backend() == "cpu":  # A loop skips the other rows' work.
      return jax.lax.map(lambda row: edit_one(*row), block)
    return jax.vmap(edit_one)(*block)

  return devices.over_rows(edit_block)(*batch)
