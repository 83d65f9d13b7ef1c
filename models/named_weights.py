"""A network's weights as a flat dictionary, such as `language/query`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from flax import nnx
import jax
import jax.numpy as jnp

from vlatrace_jax import devices
from vlatrace_jax import precision
from vlatrace_jax.models import unstacked

_Network = TypeVar("_Network", bound=nnx.Module)

# Small, and rounding them would move every action.
_ALWAYS_FLOAT32 = frozenset(
  {
    "bias",
    "scale",
    "gain",
    "patches",
    "positions",
    "extra_tokens",
    "time_in",
    "time_out",
    "state_in",
    "action_in",
    "action_out",
    "action_time_in",
    "action_time_out",
    "state_projection",
  }
)

# The axis along which a weight is split over devices, by the end of its name.
# Attention is split by heads and an MLP by hidden units, so that each needs one
# sum over the devices, of its output. Every device holds all other weights.
_SPLIT_AXES = {
  # `decoder.Blocks`.
  "query": 1,
  "key_value": 2,
  "out": 1,
  "gate_up": 3,
  "down": 1,
  # `vit.Blocks`.
  "query/kernel": 2,
  "key/kernel": 2,
  "value/kernel": 2,
  "out/kernel": 1,
  "up/kernel": 2,
  "down/kernel": 1,
  # Tables with a row for each token.
  "embedding": 0,
  "head": 0,
}

# The matrices of `decoder.Blocks`, each with the axis of a layer that meets the
# input. An accelerator holds them unstacked, with that axis first.
_INPUT_AXES = {"query": 1, "key_value": 2, "out": 0, "gate_up": 1, "down": 0}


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


def hold(name: str, weight: Any, shards: int) -> Any:
  """Moves a weight to the device, or splits it over `shards` devices."""
  axis = split_axis(name, weight.shape, shards)
  weight = arrange(name, weight)
  if axis is not None and isinstance(weight, unstacked.Unstacked):
    axis = weight.stored_axes.index(axis - 1)
  return jax.tree.map(lambda part: precision.hold(part, shards, axis), weight)


def arrange(name: str, weight: Any) -> Any:
  """Returns a weight in the form in which this kind of device holds it."""
  input_axis = _INPUT_AXES.get(name.rpartition("/")[2])
  if input_axis is None or jax.default_backend() == "cpu":
    return weight
  return unstacked.Unstacked.of(weight, first_axis=input_axis)


def split_axis(name: str, shape: tuple[int, ...], shards: int) -> int | None:
  """Returns the axis to split a weight along, or None to copy it whole."""
  for ending, axis in _SPLIT_AXES.items():
    if f"/{name}".endswith(f"/{ending}") and shape[axis] % shards == 0:
      return axis
  return None


def _name(path: tuple[Any, ...]) -> str:
  return "/".join(map(str, path))
