"""`Capture`: part of a site, or its mean, taken before it leaves the device."""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import layouts
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax import tokens

_AXES = {
  "attention": ("layers", "heads", "tokens", "keys"),
  "head_out": ("layers", "tokens", "heads", "head_width"),
}
_USUAL_AXES = ("layers", "tokens", "width")
_AVERAGED_AXES = ("steps", "layers", "heads", "tokens")
# Chosen tokens are fetched in blocks, so that few sizes are compiled.
_TOKEN_BLOCK = 16


@dataclasses.dataclass(frozen=True)
class Capture:
  """Asks `run` for part of a site, or for its mean.

  Attributes:
    site: Such as `prefix.resid_pre`.
    layers: Those to keep, in this order. By default all.
    roles: Keeps only the tokens (in `attention`, the queries) of a role or a
      group, such as `instruction` or `image`, or of a list of them. They keep
      their order, and a frame with fewer than the others is filled with NaN.
    mean: Axes to average away: `steps`, `layers`, `heads` or `tokens`. Padding
      is left out. With a list of `roles`, `tokens` leaves one mean for each.
  """

  site: str
  _: dataclasses.KW_ONLY
  layers: Sequence[int] | None = None
  roles: str | Sequence[str] | None = None
  mean: str | Sequence[str] = ()

  def __post_init__(self) -> None:
    if self.site not in sites.ALL:
      raise errors.unknown("site", self.site, sites.ALL)
    if self.layers is not None:
      object.__setattr__(self, "layers", _as_tuple("layers", self.layers))
    if self.roles is not None and not isinstance(self.roles, str):
      object.__setattr__(self, "roles", _as_tuple("roles", self.roles))
    object.__setattr__(self, "mean", _as_tuple("mean", self.mean, least=0))

  @property
  def is_whole(self) -> bool:
    """Whether it asks for the site as it is."""
    return self.layers is None and self.roles is None and not self.mean


class Reduction:
  """One capture, checked against a policy.

  Attributes:
    capture: What was asked for.
  """

  def __init__(self, capture: Capture, description: policy_lib.Description):
    sites.check([capture.site], description.sites)
    self.capture, self._site = capture, capture.site
    stack_name, name = capture.site.split(".")
    self._axes: tuple[str, ...] = _AXES.get(name, _USUAL_AXES)
    if stack_name == "action" and description.denoising_steps:
      self._axes = ("steps", *self._axes)
    can_average = [axis for axis in _AVERAGED_AXES if axis in self._axes]
    for axis in capture.mean:
      if axis not in can_average:
        raise errors.unknown(f"axis of {capture.site}", axis, can_average)

    stack = description.stack
    if stack_name == "prefix":
      stack = stack.encoder or stack
    self._layers = None
    if capture.layers is not None:
      name, last = f"In {capture.site}, layer", stack.depth - 1
      self._layers = np.array(
        [
          errors.check_count(name, layer, least=0, most=last)
          for layer in capture.layers
        ]
      )
    names = [capture.roles] if isinstance(capture.roles, str) else capture.roles
    self._groups = [
      (name, knockout_lib.roles_named(name, stack)) for name in names or ()
    ] or [("other than padding", frozenset(tokens.Role))]
    self._averages_tokens = "tokens" in capture.mean
    self._chooses_tokens = bool(names) and not self._averages_tokens
    self._keeps_groups = self._averages_tokens and isinstance(
      capture.roles, tuple
    )
    self._averaged = tuple(
      index
      for index, axis in enumerate(self._axes)
      if axis in capture.mean and not (axis == "tokens" and self._keeps_groups)
    )
    self._kept_axes = [
      axis
      for index, axis in enumerate(self._axes)
      if index not in self._averaged
    ]

  def size(self, shape: Sequence[int], layout: layouts.Layout) -> int:
    """Returns how many numbers it keeps of one frame's site of some shape."""
    sizes = dict(zip(self._axes, shape, strict=True))
    members = self._members(layout)
    if self._layers is not None:
      sizes["layers"] = len(self._layers)
    if self._chooses_tokens:
      sizes["tokens"] = int(members.any(axis=0).sum())
    elif self._keeps_groups:
      sizes["tokens"] = len(members)
    return math.prod(sizes[axis] for axis in self._kept_axes)

  def on_device(
    self, batch: jax.Array, of_rows: Sequence[layouts.Layout]
  ) -> jax.Array:
    """Reduces a batch of the whole site, given each row's layout."""
    if self.capture.is_whole:
      return batch
    weights = chosen = None
    if self._averages_tokens or self._chooses_tokens:
      members = np.stack([self._members(layout) for layout in of_rows])
      if self._averages_tokens:
        weights = np.float32(members / members.sum(axis=-1, keepdims=True))
      else:
        wanted = members.any(axis=1)
        blocks = math.ceil(wanted.sum(axis=1).max() / _TOKEN_BLOCK)
        wanted_first = np.argsort(~wanted, axis=1, kind="stable")
        chosen = wanted_first[:, : blocks * _TOKEN_BLOCK]
    return _reduce(
      batch, self._layers, chosen, weights, self._axes, self._averaged
    )

  def stack(
    self, arrays: list[np.ndarray], of_frames: Sequence[layouts.Layout]
  ) -> np.ndarray:
    """Joins the frames' results, and empties their list to free the memory."""
    longest = max(len(layout.roles) for layout in of_frames)
    padded_axes = ["keys"] if "keys" in self._axes else []
    if self._chooses_tokens:
      counts = [self._members(layout).any(axis=0).sum() for layout in of_frames]
      most, token_axis = max(counts), self._kept_axes.index("tokens")
    elif self._site in sites.PREFIX and not self._averages_tokens:
      padded_axes.append("tokens")
    stacked = np.empty(0)
    for index in reversed(range(len(arrays))):
      array, length = arrays.pop(), len(of_frames[index].roles)
      for axis in padded_axes:
        array = pad_prefix(array, length, longest, self._kept_axes.index(axis))
      if self._chooses_tokens:
        array = array.take(range(counts[index]), token_axis)
        places = [counts[index]] * (most - counts[index])
        array = np.insert(array, np.array(places, int), np.nan, token_axis)
      if not stacked.size:
        stacked = np.empty((len(of_frames), *array.shape), array.dtype)
      stacked[index] = array
    return stacked

  def _members(self, layout: layouts.Layout) -> np.ndarray:
    """Returns which tokens each group has, `[groups, tokens]`."""
    roles, members = layout.tokens_at(self._site), []
    for name, group in self._groups:
      members.append(np.isin(roles, list(group - {tokens.Role.PADDING})))
      if not members[-1].any():
        present = {tokens.Role(role).name.lower() for role in roles.tolist()}
        raise errors.UserError(
          f"A frame has no token of the role {name} at {self._site}. Choose "
          f"from: {', '.join(sorted(present - {'padding'}))}."
        )
    return np.stack(members)


class Reducer:
  """All the captures of one run, as `querying.Query.reduce` takes them.

  Attributes:
    by_site: Their reductions.
  """

  def __init__(
    self,
    wanted: Any,
    description: policy_lib.Description,
    layout_of: layouts.Layouts,
  ):
    """Takes a site's name or a `Capture`, or a list of them."""
    self._layout_of = layout_of
    self.by_site: dict[str, Reduction] = {}
    if isinstance(wanted, Capture):
      wanted = [wanted]
    for capture in _as_tuple("capture", wanted or (), least=0):
      if not isinstance(capture, Capture):
        capture = Capture(capture)
      reduction = Reduction(capture, description)
      if self.by_site.setdefault(capture.site, reduction).capture != capture:
        raise errors.UserError(
          f"{capture.site} is captured in two ways. Capture what both need "
          "once, or make two runs."
        )

  def __call__(
    self, batch: Mapping[str, jax.Array], inputs: Sequence[policy_lib.Inputs]
  ) -> dict[str, jax.Array]:
    """Reduces a batch's record, given each row's inputs."""
    of_rows = [self._layout_of(row) for row in inputs]
    return dict(batch) | {
      site: reduction.on_device(batch[site], of_rows)
      for site, reduction in self.by_site.items()
    }


def pad_prefix(
  array: np.ndarray, length: int, longest: int, axis: int = 0
) -> np.ndarray:
  """Inserts zeros after a prefix of `length` tokens, up to `longest`.

  Args:
    array: One frame's.
    length: Of its prefix, with which the axis begins.
    longest: Of any frame's prefix.
    axis: Where the tokens are.

  Returns:
    The array. A zero is `Role.PADDING` among roles, and empty among texts.
  """
  if length == longest:
    return array
  places = [length] * (longest - length)
  return np.insert(array, places, np.zeros((), array.dtype), axis)


@functools.partial(jax.jit, static_argnames=("axes", "averaged"))
def _reduce(
  batch: jax.Array,
  layers: jax.Array | None,
  chosen: jax.Array | None,
  weights: jax.Array | None,
  axes: tuple[str, ...],
  averaged: tuple[int, ...],
) -> jax.Array:
  token_axis = axes.index("tokens")

  def of_row(x: jax.Array, chosen: Any, weights: Any) -> jax.Array:
    if layers is not None:
      x = x.take(layers, axes.index("layers"))
    if chosen is not None:
      x = x.take(chosen, token_axis)
    if weights is not None:
      means = jnp.tensordot(weights, x, (1, token_axis), precision="highest")
      x = jnp.moveaxis(means, 0, token_axis)
    return x.mean(axis=averaged)

  return jax.vmap(of_row)(batch, chosen, weights)


def _as_tuple(name: str, value: Any, least: int = 1) -> tuple[Any, ...]:
  if isinstance(value, str | numbers.Integral):
    return (value,)
  if not np.iterable(value) or len(values := tuple(value)) < least:
    raise errors.UserError(
      f"{name}={value!r} is not a list of values. List some, or leave it out."
    )
  return values
