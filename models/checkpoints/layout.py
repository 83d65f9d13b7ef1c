"""Says which stored tensor fills which part of a network, and then fills it."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
import hashlib
import math
import re
from typing import Any, NamedTuple

from flax import nnx
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import precision
from vlatrace_jax.models import named_weights
from vlatrace_jax.models.checkpoints import tensors as tensors_lib

Index = tuple[Any, ...]
_SLAB = 2**24  # Values that are checked at once, to bound the memory.


class _Piece(NamedTuple):
  name: str
  where: Index
  convert: Callable[[np.ndarray], np.ndarray]


class Layout:
  """A network's weights in PyTorch's terms.

  A `target` is one of our weights, or a module of them. A `layer` is an index
  into its leading axis.

  Attributes:
    shapes: Every tensor that is needed, by name.
    unused: Patterns of the tensors that may be there but are never run.
  """

  def __init__(self, skeleton: nnx.Module):
    self._skeleton = skeleton
    self._ours = {
      name: weight.shape for name, weight in named_weights.of(skeleton).items()
    }
    self._pieces: dict[str, list[_Piece]] = collections.defaultdict(list)
    self._zeros: dict[str, list[Index]] = collections.defaultdict(list)
    self.shapes: dict[str, tuple[int, ...]] = {}
    self.unused: list[str] = []

  def shape(self, target: str, index: Index = ()) -> tuple[int, ...]:
    """Returns the shape of part of one of our weights."""
    return np.broadcast_to(0, self._ours[target])[index].shape

  def add(
    self,
    target: str,
    name: str,
    shape: Sequence[int] | None = None,
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
    index: Index = (),
  ) -> None:
    """Fills `target[index]` with a tensor, converted and then reshaped."""
    self.shapes[name] = tuple(shape or self.shape(target, index))
    self._pieces[target].append(_Piece(name, index, convert))

  def zero(self, target: str, *index: int) -> None:
    """Fills part of a stack with zeros, for a layer that lacks that weight."""
    self._zeros[target].append(index)

  def dense(self, target: str, name: str, *layer: int) -> None:
    """Fills a `layers.Dense` from an `nn.Linear`."""
    self.fused([target], name, *layer)

  def fused(self, targets: Sequence[str], name: str, *layer: int) -> None:
    """Fills several equal `layers.Dense` from one `nn.Linear`."""
    rows = math.prod(self.shape(f"{targets[0]}/bias", layer))
    columns = math.prod(self.shape(f"{targets[0]}/kernel", layer)) // rows
    for part, target in enumerate(targets):

      def own_rows(x: np.ndarray, first: int = part * rows) -> np.ndarray:
        return x[first : first + rows].T

      shape = (len(targets) * rows, columns)
      self.add(f"{target}/kernel", f"{name}.weight", shape, own_rows, layer)
      self.add(f"{target}/bias", f"{name}.bias", shape[:1], own_rows, layer)

  def convolution(self, target: str, name: str, *layer: int) -> None:
    """Fills a kernel `[height, width, in, out]` and a bias from `nn.Conv2d`."""
    height, width, inputs, outputs = self.shape(f"{target}/kernel", layer)
    self.add(
      f"{target}/kernel",
      f"{name}.weight",
      shape=(outputs, inputs, height, width),
      convert=lambda kernel: kernel.transpose(2, 3, 1, 0),
      index=layer,
    )
    self.add(f"{target}/bias", f"{name}.bias", index=layer)

  def norm(self, target: str, name: str, *layer: int) -> None:
    """Fills a `layers.LayerNorm`."""
    self.add(f"{target}/scale", f"{name}.weight", index=layer)
    self.add(f"{target}/bias", f"{name}.bias", index=layer)

  def check(self, stored: tensors_lib.Tensors, place: object) -> None:
    """Refuses a missing, surplus or misshapen tensor, by name."""
    surplus = [
      tensor.name
      for name, tensor in stored.items()
      if name not in self.shapes
      and not any(re.fullmatch(pattern, name) for pattern in self.unused)
    ]
    problems = []
    if missing := self.shapes.keys() - stored.keys():
      problems.append(f"it lacks {some(missing)}")
    if surplus:
      problems.append(f"it holds {some(surplus)}, which we would ignore")
    problems += [
      f"{stored[name].name} is {stored[name].shape}; the rest imply {shape}"
      for name, shape in self.shapes.items()
      if name in stored and stored[name].shape != shape
    ][:1]
    if problems:
      raise errors.UserError(
        f"{place} is not a checkpoint that can be run: {'; '.join(problems)}."
      )

  def read(self, stored: tensors_lib.Tensors, dtype: str) -> tuple[Any, str]:
    """Returns the network in a precision, and the stored weights' digest."""
    weights, digests = {}, {}
    shards = named_weights.shards(self._skeleton, dtype)
    for target, shape in self._ours.items():
      array = precision.aligned_empty(
        shape, jnp.dtype(named_weights.dtype_of(target, dtype))
      )
      for index in self._zeros[target]:
        array[index] = 0
      for name, index, convert in self._pieces[target]:
        values, digests[name] = checked(stored[name])
        _assign(array[index], convert(values))
      weights[target] = named_weights.hold(target, array, shards)
    digest = hashlib.sha256(b"".join(digests[name] for name in sorted(digests)))
    return named_weights.fill(self._skeleton, weights), digest.hexdigest()

  def unfilled(self) -> Mapping[str, int]:
    """Returns how many values of each weight are not filled exactly once."""
    short = {
      target: math.prod(shape)
      - sum(
        math.prod(self.shape(target, piece.where))
        for piece in self._pieces[target]
      )
      - sum(
        math.prod(self.shape(target, index)) for index in self._zeros[target]
      )
      for target, shape in self._ours.items()
    }
    return {target: count for target, count in short.items() if count}


def some(names: Iterable[str]) -> str:
  """Names the first of some tensors, and counts the others."""
  first, *rest = sorted(names)
  return f"{first} and {len(rest)} more" if rest else first


def checked(tensor: tensors_lib.Tensor) -> tuple[np.ndarray, bytes]:
  """Returns a tensor that holds finite floats, and its digest."""
  values = np.ascontiguousarray(tensor.read())
  if not jnp.issubdtype(values.dtype, jnp.floating):
    raise errors.UserError(
      f"{tensor.name} holds {values.dtype} values. Use a checkpoint that is "
      "not quantized."
    )
  flat = values.reshape(-1)
  slabs = (flat[i : i + _SLAB] for i in range(0, flat.size, _SLAB))
  if not all(np.isfinite(slab).all() for slab in slabs):
    raise errors.UserError(
      f"{tensor.name} holds NaN or infinity, as after a training run diverges. "
      "Use an earlier step."
    )
  return values, hashlib.sha256(flat.view(np.uint8).data).digest()


def _assign(part: np.ndarray, values: np.ndarray) -> None:
  # NumPy transposes integers several times as fast as bfloat16.
  if part.dtype == values.dtype == jnp.bfloat16:
    part, values = part.view(np.uint16), values.view(np.uint16)
  part[...] = values.reshape(part.shape)
