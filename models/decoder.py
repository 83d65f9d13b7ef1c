"""The layers of Gemma and Llama, and of π0.5's action expert."""

import dataclasses
import re
from typing import Any, NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp

from vlatrace_jax import precision
from vlatrace_jax import sites
from vlatrace_jax.models import layers
from vlatrace_jax.models import transformer


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes of one stack. The defaults are Gemma's; Llama gates with `silu`."""

  depth: int
  width: int
  heads: int
  key_heads: int
  head_width: int
  mlp_width: int
  activation: str = "gelu"
  epsilon: float = 1e-6
  # The ranks of openpi's LoRA adapters, or 0.
  attention_rank: int = 0
  mlp_rank: int = 0
  rope_base: float = 10_000

  def site_widths(self, stack: str) -> dict[str, int]:
    """Returns `Description.widths` for a stack of these layers."""
    return sites.widths(
      stack,
      width=self.width,
      head_width=self.head_width,
      mlp_width=self.mlp_width,
    )


class Cache(NamedTuple):
  """Rotated keys and values, `[..., tokens, key_heads, head_width]` each."""

  keys: jax.Array
  values: jax.Array


class Norm(nnx.Module):
  """RMSNorm whose weight is stored as its distance from one."""

  def __init__(
    self, width: int, *, stack: layers.Shape = (), epsilon: float = 1e-6
  ):
    self.scale = nnx.Param(jnp.zeros((*stack, width)))
    self.epsilon = epsilon

  def __call__(
    self, x: jax.Array, modulation: jax.Array | None = None
  ) -> tuple[jax.Array, float]:
    """Returns the normalized input, and a gate that is always open."""
    return layers.rms_normalize(x, self.epsilon) * (1 + self.scale[...]), 1.0


class AdaptiveNorm(nnx.Module):
  """RMSNorm whose scale, shift and gate come from the flow's time.

  Attributes:
    modulation: Maps the time's embedding to the second argument of a call.
  """

  def __init__(self, width: int, *, stack: layers.Shape = (), rngs: nnx.Rngs):
    self.modulation = layers.Dense(
      (width,), (3 * width,), stack=stack, rngs=rngs
    )

  def __call__(
    self, x: jax.Array, modulation: jax.Array | None
  ) -> tuple[jax.Array, jax.Array]:
    """Returns the normalized input, and the gate for its residual branch."""
    assert modulation is not None
    scale, shift, gate = jnp.split(modulation, 3)
    return layers.rms_normalize(x) * (1 + scale) + shift, gate


class _Adapter(nnx.Module):
  def __init__(self, shape: layers.Shape, rank: int, *, rngs: nnx.Rngs):
    *stack, rows, columns = shape
    self.a = layers.normal(rngs, (*stack, rows, rank), rows)
    self.b = layers.normal(rngs, (*stack, rank, columns), rank)


class Blocks(nnx.Module):
  """All layers' weights, stacked. `transformer.run` calls each layer."""

  def __init__(self, config: Config, *, adaptive: bool, rngs: nnx.Rngs):
    depth, width, mlp = config.depth, config.width, config.mlp_width
    heads, key_heads, head = config.heads, config.key_heads, config.head_width
    self.activation, self.rope_base = config.activation, config.rope_base

    def norm() -> Norm | AdaptiveNorm:
      if adaptive:
        return AdaptiveNorm(width, stack=(depth,), rngs=rngs)
      return Norm(width, stack=(depth,), epsilon=config.epsilon)

    self.attention_norm = norm()
    self.query = layers.normal(rngs, (depth, heads, width, head), width)
    self.key_value = layers.normal(
      rngs, (depth, 2, key_heads, width, head), width
    )
    self.out = layers.normal(rngs, (depth, heads, head, width), heads * head)
    self.mlp_norm = norm()
    self.gate_up = layers.normal(rngs, (depth, 2, width, mlp), width)
    self.down = layers.normal(rngs, (depth, mlp, width), mlp)
    # Kept apart from the weights, since bfloat16 would round a merged one away.
    ranks = dict.fromkeys(("query", "key_value", "out"), config.attention_rank)
    ranks |= dict.fromkeys(("gate_up", "down"), config.mlp_rank)
    self.adapters = nnx.Dict(
      {
        name: _Adapter(getattr(self, name).shape, rank, rngs=rngs)
        for name, rank in ranks.items()
        if rank
      }
    )

  def __call__(
    self,
    x: jax.Array,
    allowed: jax.Array,
    hooks: transformer.Unhooked,
    *,
    positions: jax.Array,
    earlier: tuple[Cache, ...] = (),
    modulations: tuple[Any, Any] = (None, None),
    only: jax.Array | None = None,
  ) -> tuple[jax.Array, Cache]:
    """Runs one layer.

    Args:
      x: `[tokens, width]`.
      allowed: The attention mask, `[heads, tokens, keys]`.
      hooks: Is called at each site inside the block.
      positions: Each token's, for the rotary embedding, `[tokens]`.
      earlier: Keys and values that come before the tokens' own, in order.
      modulations: Its part of `modulate`'s result, if the norms are adaptive.
      only: Indexes the tokens to update, if the others are just attended to.

    Returns:
      The new `x`, and the tokens' own keys and values.
    """
    normed, gate = self.attention_norm(x, modulations[0])
    key, value = jnp.unstack(
      self._project("key_value", "td,ckdw->tckw", normed), axis=1
    )
    dtype = precision.read(self.key_value).dtype
    key = layers.rope(key, positions, self.rope_base)
    cache = Cache(key.astype(dtype), value.astype(dtype))
    if only is not None:
      x, normed, positions = x[only], normed[only], positions[only]
      allowed = allowed[:, only]
    query = self._project("query", "td,hdw->thw", normed)
    query = layers.rope(query, positions, self.rope_base)
    keys, values = zip(*earlier, cache, strict=True)
    mixed = hooks.attend(query, keys, values, allowed)
    x += gate * self._project("out", "thw,hwd->td", mixed)

    normed, gate = self.mlp_norm(x, modulations[1])
    if jax.default_backend() == "cpu":
      # A joint product would transpose the largest stacked weight each call.
      switch, up = (
        self._project("gate_up", "td,df->tf", normed, part) for part in range(2)
      )
    else:  # Two would each copy their half of the unstacked one.
      joint = self._project("gate_up", "td,cdf->tcf", normed)
      switch, up = jnp.unstack(joint, axis=1)
    hidden = layers.ACTIVATIONS[self.activation](switch) * up
    hidden = hooks.visit("mlp_hidden", hidden)
    down = self._project("down", "tf,fd->td", hidden)
    return x + hooks.visit("mlp_out", gate * down), cache

  def modulate(self, conditioning: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns what every layer's adaptive norms take, given `[..., width]`."""
    return jax.lax.map(
      lambda norms: tuple(norm.modulation(conditioning) for norm in norms),
      (self.attention_norm, self.mlp_norm),
    )

  def _project(
    self, name: str, subscripts: str, x: jax.Array, part: Any = ...
  ) -> jax.Array:
    matrix = getattr(self, name)[part]
    y = precision.einsum(subscripts, x, matrix, is_rounded=True)
    if name not in self.adapters:
      return y
    # As in openpi, an axis that the result lacks is summed after each factor.
    # So the output projection's second factor is summed over its heads.
    given, weight, result = re.split(",|->", subscripts)
    rows, columns = weight[-2], weight[-1]
    thin, adapter = result.replace(columns, "r"), self.adapters[name]
    x = precision.einsum(
      f"{given},{weight.replace(columns, 'r')}->{thin}", x, adapter.a[part]
    )
    return y + precision.einsum(
      f"{thin},{weight.replace(rows, 'r')}->{result}", x, adapter.b[part]
    )
