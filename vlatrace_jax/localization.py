"""Where attention falls: the three metrics of VLA-Trace (Shi et al., 2026).

Each takes a heatmap and a boolean mask, `[..., patches]`, whose leading axes
broadcast, and returns `[...]` in float32. They are pure, so `jit` and `vmap`
them. A heatmap that is all zero or holds a NaN points nowhere, and gives NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import special

from vlatrace_jax import errors

__all__ = ["chance", "hit", "iou", "mass"]


def mass(heatmap: Any, mask: Any) -> jax.Array:
  """Returns the share of the heatmap that lies inside the mask."""
  heatmap, mask = _checked(heatmap, mask)
  return _nan_if_empty(heatmap, (heatmap * mask).sum(-1) / heatmap.sum(-1))


def iou(heatmap: Any, mask: Any) -> jax.Array:
  """Returns IoU₉₀: the overlap of the mask with the `top` patches.

  An empty mask gives NaN, as in the authors' toolkit, whose means skip it.

  Args:
    heatmap: Attention weights.
    mask: The region.
  """
  heatmap, mask = _checked(heatmap, mask)
  high = top(heatmap)
  overlap = (high & mask).sum(-1) / (high | mask).sum(-1)
  return _nan_if_empty(heatmap, jnp.where(mask.any(-1), overlap, jnp.nan))


def hit(heatmap: Any, mask: Any) -> jax.Array:
  """Returns 1 if the heatmap's first maximum lies in the mask, else 0."""
  heatmap, mask = _checked(heatmap, mask)
  peak = heatmap.argmax(-1, keepdims=True) == jnp.arange(mask.shape[-1])
  return _nan_if_empty(heatmap, (peak & mask).any(-1))


def chance(heatmap: Any, mask: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
  """Returns the mean mass, IoU₉₀ and hit over all shuffles of the heatmap."""
  heatmap, mask = _checked(heatmap, mask)
  patches = mask.shape[-1]
  inside = mask.sum(-1, keepdims=True)
  high = top(heatmap).sum(-1, keepdims=True)
  both = jnp.arange(patches + 1)
  # The overlap is hypergeometric: these are the cells of its 2 x 2 table.
  cells = (both, inside - both, high - both, patches - inside - high + both)
  possible = (cells[1] >= 0) & (cells[2] >= 0) & (cells[3] >= 0)
  table = special.gammaln(both + 1.0)
  logs = sum(-table[jnp.clip(cell, 0, patches)] for cell in cells)
  odds = jax.nn.softmax(jnp.where(possible, logs, -jnp.inf))
  overlap = (odds * both / jnp.maximum(inside + high - both, 1)).sum(-1)
  share = _nan_if_empty(heatmap, inside[..., 0] / patches)
  overlap = _nan_if_empty(heatmap, jnp.where(mask.any(-1), overlap, jnp.nan))
  return share, overlap, share


def top(heatmap: jax.Array) -> jax.Array:
  """Returns the patches at or above the 90th percentile, ties included."""
  # No value lies between an interpolated percentile and the next one up, so
  # comparing with that one is the same, and is safe from rounding.
  rank = -(-9 * (heatmap.shape[-1] - 1) // 10)
  return heatmap >= jnp.sort(heatmap)[..., rank, None]


def _checked(heatmap: Any, mask: Any) -> tuple[jax.Array, jax.Array]:
  heatmap, mask = jnp.asarray(heatmap), jnp.asarray(mask)
  if not heatmap.ndim or heatmap.shape[-1:] != mask.shape[-1:]:
    raise errors.UserError(
      f"The heatmap has shape {heatmap.shape} and the mask {mask.shape}. Both "
      "must end in the same number of patches."
    )
  wide = jnp.promote_types(heatmap.dtype, jnp.float32)
  return heatmap.astype(wide), mask != 0


def _nan_if_empty(heatmap: jax.Array, values: jax.Array) -> jax.Array:
  return jnp.where(heatmap.sum(-1) > 0, values.astype(jnp.float32), jnp.nan)
