"""A network's weights as a flat dictionary, such as `language/query`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from flax import nnx
import jax.numpy as jnp

from vlatrace_jax import devices

_Network = TypeVar("_Network", bound=nnx.Module)

# Small, and rounding them would move every action.
_ALWAYS_FLOAT32 = frozenset(
  {
    *("bias", "scale", "gain", "patches", "positions", "extra_tokens"),
    *("time_in", "time_out", "action_in", "action_out"),
  }
)


def of(network: nnx.Module) -> dict[str, Any]:
  """Returns the weights, or for a skeleton their shapes and types."""
  flat = nnx.to_flat_state(nnx.state(network))
  return {_name(path): weight.get_value() for path, weight in flat}


def fill(skeleton: _Network, weights: Mapping[str, Any]) -> _Network:
  """Returns a network like `skeleton` that holds `weights`."""
  graph, state = nnx.split(skeleton)
  filled = [
    (path, weight.replace(weights[_name(path)]))
    for path, weight in nnx.to_flat_state(state)
  ]
  return nnx.merge(graph, nnx.from_flat_state(filled))


def dtype_of(name: str, dtype: str) -> str:
  """Returns the precision that a weight is held in when `dtype` is asked."""
  return dtype if _ALWAYS_FLOAT32.isdisjoint(name.split("/")) else "float32"


def shards(skeleton: nnx.Module, dtype: str) -> int:
  """Returns over how many devices a network must be split."""
  return devices.weight_shards(
    sum(
      weight.size * jnp.dtype(dtype_of(name, dtype)).itemsize
      for name, weight in of(skeleton).items()
    )
  )


def _name(path: tuple[Any, ...]) -> str:
  return "/".join(map(str, path))
