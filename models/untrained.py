"""A network of a checkpoint's shape, with the weights before any training."""

import copy
import hashlib
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp

from vlatrace_jax.models import base
from vlatrace_jax.models import named_weights


def like(policy: base.Policy, seed: int) -> Any:
  """Returns the same policy with random weights, made on first use."""

  def make() -> tuple[Any, str]:
    kind, config = type(policy.weights), policy.weights.config
    held = {
      name: (weight.dtype, jax.tree.map(lambda part: part.sharding, weight))
      for name, weight in named_weights.of(policy.weights).items()
    }
    policy.release()  # Only one network may fit in memory.

    def draw(key: jax.Array) -> dict[str, Any]:
      weights = named_weights.of(kind(config, rngs=nnx.Rngs(key)))
      return {
        name: named_weights.arrange(name, _as_held(weights[name], dtype))
        for name, (dtype, _) in held.items()
      }

    shardings = {name: sharding for name, (_, sharding) in held.items()}
    with jax.threefry_partitionable(True):
      key = jax.random.key(seed, impl="threefry2x32")
      weights = jax.jit(draw, out_shardings=shardings)(key)
    skeleton = nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0)))
    digest = hashlib.sha256(f"untrained {seed} {config!r}".encode())
    return named_weights.fill(skeleton, weights), digest.hexdigest()

  twin = copy.copy(policy)
  base.Policy.__init__(twin, base.Weights(make))
  return twin


def _as_held(weight: jax.Array, dtype: Any) -> jax.Array:
  """Rounds a weight as `precision.hold` keeps it."""
  if dtype == jnp.uint16:
    return jax.lax.bitcast_convert_type(weight.astype(jnp.bfloat16), dtype)
  return weight.astype(dtype)
