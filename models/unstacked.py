"""A stack of layers' arrays, held as a separate array for each layer.

A GPU's matrix kernels take whole buffers. In a loop over stacked layers, XLA
therefore copies each layer's weights and cache out of their stacks, which in a
decoding step takes twice as long as the products themselves. `transformer.run`
unrolls its loop over these instead, and copies nothing.
"""

from collections.abc import Sequence
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Unstacked:
  """Is read and assigned to as the stack would be, but that copies it.

  Attributes:
    layers: The arrays.
    first_axis: Which axis of a layer is stored first. A weight that begins with
      its input's axis is a plain matrix, and needs no transposing.
  """

  layers: tuple[Any, ...]
  first_axis: int = dataclasses.field(default=0, metadata={"static": True})

  @classmethod
  def of(cls, stack: Any, first_axis: int = 0) -> "Unstacked":
    """Splits an array. The parts of a NumPy array are views of it."""
    order = _order(stack.ndim - 1, first_axis)
    return cls(tuple(layer.transpose(order) for layer in stack), first_axis)

  @property
  def shape(self) -> tuple[int, ...]:
    """The stack's."""
    first, *others = self.layers[0].shape
    others.insert(self.first_axis, first)
    return (len(self.layers), *others)

  @property
  def dtype(self) -> Any:
    """The stack's."""
    return self.layers[0].dtype

  @property
  def stored_axes(self) -> list[int]:
    """A layer's axes, in the order in which they are stored."""
    return _order(self.layers[0].ndim, self.first_axis)

  def layer(self, index: int) -> jax.Array:
    """Returns one layer, with its axes in the stack's order."""
    return jnp.moveaxis(self.layers[index], 0, self.first_axis)

  def __getitem__(self, index: Any) -> jax.Array:
    return jnp.stack([self.layer(i) for i in range(len(self.layers))])[index]

  def __setitem__(self, index: Any, value: Any) -> None:
    edited = Unstacked.of(self[...].at[index].set(value), self.first_axis)
    self.layers = tuple(
      jax.device_put(new, old.sharding)
      for new, old in zip(edited.layers, self.layers, strict=True)
    )


def is_in(tree: Any) -> bool:
  """Returns whether any array of a tree is unstacked."""
  return any(map(_is_unstacked, jax.tree.leaves(tree, is_leaf=_is_unstacked)))


def layer_of(tree: Any, index: int) -> Any:
  """Returns one layer of every stack in a tree, whichever way it is held."""
  return jax.tree.map(
    lambda stack: stack.layer(index) if _is_unstacked(stack) else stack[index],
    tree,
    is_leaf=_is_unstacked,
  )


def gather(layers: Sequence[Any]) -> Any:
  """Turns a tree for each layer into one tree of unstacked arrays."""
  return jax.tree.map(lambda *arrays: Unstacked(arrays), *layers)


def _order(rank: int, first_axis: int) -> list[int]:
  return [first_axis, *(axis for axis in range(rank) if axis != first_axis)]


def _is_unstacked(node: Any) -> bool:
  return isinstance(node, Unstacked)
