"""The one loop over a transformer's layers, where `sites.Hooks` take effect."""

from collections.abc import Callable, Mapping
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import attention
from vlatrace_jax import errors
from vlatrace_jax import policy
from vlatrace_jax import sites
from vlatrace_jax import tokens as tokens_lib
from vlatrace_jax.models import unstacked

EVERY_TOKEN = slice(None)


class Tokens(NamedTuple):
  """The tokens of one pass. The queries are the last of the keys.

  Attributes:
    roles: The role of each key, `[keys]`.
    edges: Which keys each query attends to without hooks, `[queries, keys]`.
    stacks: Which queries each stack of sites (`prefix`, `action`) means.
    action_queries: Indexes the queries that the `attention` tap records.
    prompt_queries: Indexes those that the `word_attention` tap records.
    keys_by_layer: Which keys each layer has, `[layers, keys]`, if some lack
      any. A layer of cross-attention lacks the queries' own.
  """

  roles: jax.Array
  edges: jax.Array
  stacks: Mapping[str, slice]
  action_queries: Any = None
  prompt_queries: Any = None
  keys_by_layer: jax.Array | None = None

  @property
  def query_roles(self) -> jax.Array:
    """The role of each query."""
    return self.roles[-len(self.edges) :]


class Position(NamedTuple):
  """Where a loop over layers or denoising steps stands."""

  at: Any
  length: int


class Pass(NamedTuple):
  """The result of running some tokens through every layer.

  Attributes:
    states: The output tokens', after the last layer, `[outputs, width]`.
    cache: Each layer's keys and values, if the blocks keep them. They are
      `Unstacked` if the weights are.
    record: The taps and captures.
  """

  states: jax.Array
  cache: Any
  record: policy.Record


def run(
  blocks: Any,
  states: jax.Array,
  tokens: Tokens,
  hooks: sites.Hooks,
  *,
  step: Position | None = None,
  by_layer: Mapping[str, Any] | None = None,
  outputs: Any = None,
  **shared: Any,
) -> Pass:
  """Runs tokens through a stack of blocks.

  Args:
    blocks: All layers' weights, stacked or `Unstacked`. One layer is called as
      `block(x, allowed, layer_hooks, ...)`, and returns `x` and its cache.
    states: Before the first layer, `[queries, width]`.
    tokens: What those tokens are.
    hooks: What to change and record. Sites outside `tokens.stacks` belong to
      another pass. The token mask may cover later tokens too.
    step: The denoising step, if this pass is one of several.
    by_layer: More arguments of a block, with a leading axis of layers.
    outputs: Indexes the tokens whose last states are needed, if not all. The
      block must then take the argument `only`, as `decoder.Blocks` does.
    **shared: More arguments of a block, the same for all layers.

  Returns:
    The pass.
  """
  queries, keys = tokens.edges.shape
  depth = len(hooks.knockout.blocked)
  blocked_roles, blocked_tokens = hooks.knockout.blocked, hooks.blocked_tokens
  if hooks.blocked_by_step is not None:
    assert step is not None, "This pass is no denoising step."
    blocked_roles = blocked_roles | jnp.asarray(hooks.blocked_by_step)[step.at]
  if blocked_tokens is not None:
    blocked_tokens = blocked_tokens[:, keys - queries : keys, :keys]

  def run_layer(x: jax.Array, layer: Any) -> tuple[jax.Array, Any]:
    block, arguments, blocked_roles, blocked_tokens, index = layer
    positions = (Position(index, depth),)
    layer_hooks = LayerHooks(
      hooks, tokens, positions if step is None else (step, *positions)
    )
    allowed = attention.mask(
      tokens.edges, tokens.roles, blocked_roles, blocked_tokens
    )
    x = layer_hooks.visit("resid_pre", x)
    x, cache = block(x, allowed, layer_hooks, **arguments, **shared)
    x = layer_hooks.visit("resid_post", x)
    return x, (cache, layer_hooks.record | _state_taps(hooks.taps, x, tokens))

  layers = (
    blocks,
    dict(by_layer or {}),
    blocked_roles,
    blocked_tokens,
    jnp.arange(depth),
  )
  if not unstacked.is_in(layers):
    last, (cache, record) = jax.lax.scan(run_layer, states, layers)
    last = last if outputs is None else last[outputs]
  else:
    last, (cache, record), before_last = _unroll(
      run_layer, states, layers, has_large_masks=queries == keys
    )
    is_edited = any(
      edit.site.partition(".")[0] in tokens.stacks for edit in hooks.edits
    )
    if outputs is not None and is_edited:  # An edit takes all tokens at once.
      last = last[outputs]
    elif outputs is not None:
      # The last layer again, for these tokens alone. Of its first run, the
      # compiler keeps only the cache and whatever is recorded.
      block, arguments, *blocked, _ = unstacked.layer_of(layers, depth - 1)
      allowed = attention.mask(tokens.edges, tokens.roles, *blocked)
      last, _ = block(
        before_last, allowed, Unhooked(), only=outputs, **arguments, **shared
      )
  for name, first in _state_taps(hooks.taps, states, tokens).items():
    record[name] = jnp.concat([first[None], record[name]])
  return Pass(last, cache, record)


def _unroll(
  run_layer: Callable[..., Any],
  x: jax.Array,
  layers: Any,
  *,
  has_large_masks: bool,
) -> tuple[jax.Array, tuple[Any, policy.Record], jax.Array]:
  """Returns what `jax.lax.scan` would, and the last layer's input."""
  run_layer = jax.jit(run_layer)  # So that all layers share one trace.
  caches, records = [], []
  for index in range(len(layers[-1])):
    block, arguments, blocked, *rest = unstacked.layer_of(layers, index)
    if has_large_masks:  # XLA would make all layers' at once, and hold them.
      x, blocked = jax.lax.optimization_barrier((x, blocked))
    before = x
    x, (cache, record) = run_layer(x, (block, arguments, blocked, *rest))
    caches.append(cache)
    records.append(record)
  record = jax.tree.map(lambda *by_layer: jnp.stack(by_layer), *records)
  return x, (unstacked.gather(caches), record), before


class Unhooked:
  """What a block calls at its sites. This one changes and records nothing."""

  def visit(self, name: str, x: jax.Array) -> jax.Array:
    """Returns the activation that the block goes on with."""
    return x

  def attend(
    self,
    query: jax.Array,
    key: attention.Parts,
    value: attention.Parts,
    allowed: Any,
  ) -> jax.Array:
    """Returns each head's output, `[queries, heads, head_width]`."""
    return attention.attend(query, key, value, allowed)[0]


@dataclasses.dataclass
class LayerHooks(Unhooked):
  """Edits and records the sites of one layer, while that layer is traced.

  Attributes:
    hooks: Those of the whole forward pass.
    tokens: Those of this pass.
    positions: This denoising step, if there is one, and this layer.
    record: The captures and attention taps so far.
  """

  hooks: sites.Hooks
  tokens: Tokens
  positions: tuple[Position, ...]
  record: policy.Record = dataclasses.field(default_factory=dict)

  def visit(self, name: str, x: jax.Array) -> jax.Array:
    """Edits an activation, and captures the result."""
    x = self._edit(name, x)
    self._capture(name, x)
    return x

  def attend(
    self,
    query: jax.Array,
    key: attention.Parts,
    value: attention.Parts,
    allowed: Any,
  ) -> jax.Array:
    """Attends, and visits the sites `attention` and `head_out`."""
    present: Any = True
    if self._edits("attention", sites.BEFORE_SOFTMAX):
      allowed = allowed * ~self._removed(sites.BEFORE_SOFTMAX, allowed.shape)
    if self.tokens.keys_by_layer is None:
      mixed, weights = attention.attend(query, key, value, allowed)
    else:
      present = self.tokens.keys_by_layer[self.positions[-1].at]
      mixed, weights = attention.attend_among(
        query, key, value, allowed, present
      )
    if self._edits("attention", sites.AFTER_SOFTMAX):
      weights *= ~self._removed(sites.AFTER_SOFTMAX, weights.shape)
      mixed = attention.mix_values(weights, value)
    if self._edits("attention"):
      # An edit may restore an edge that was knocked out, but must not reach
      # padding, or the slots of tokens that have not been generated yet.
      possible = self.tokens.edges | attention.to_self(*weights.shape[1:])
      possible &= present
      weights = jnp.where(possible, self._edit("attention", weights), 0)
      mixed = attention.mix_values(weights, value)
    self._capture("attention", weights)
    self.record |= _attention_taps(self.hooks.taps, weights, self.tokens)
    return self.visit("head_out", mixed)

  def _removed(self, stage: str, shape: tuple[int, ...]) -> jax.Array:
    """Returns the edges that edits remove, `[heads, queries, keys]`."""
    removed = jnp.zeros(shape, bool)
    for edit, queries in self._edits("attention", stage):
      before = removed[:, queries]
      where = self._select(edit, "where", before.shape)
      where &= self._tokens_with_roles(edit)[queries, None]
      removed = removed.at[:, queries].set(before | where)
    return removed & ~attention.to_self(*shape[1:])

  def _edits(
    self, name: str, removes_edges: str = ""
  ) -> list[tuple[sites.Edit, slice]]:
    """Returns the edits of a name in this pass, each with its queries."""
    return [
      (edit, queries)
      for stack, queries in self.tokens.stacks.items()
      for edit in self.hooks.edits
      if edit.site == f"{stack}.{name}" and edit.removes_edges == removes_edges
    ]

  def _edit(self, name: str, x: jax.Array) -> jax.Array:
    for edit, queries in self._edits(name):
      index = _index_tokens(name, queries)
      old = x[index]
      token_axis = len(index) - 1
      keep = self._select(edit, "keep", old.shape)
      value, has_value = self._value(edit, old.shape, token_axis)
      where = jnp.logical_and(self._select(edit, "where", old.shape), has_value)
      if edit.roles is not None:
        by_token = self._tokens_with_roles(edit)[queries]
        where &= _along(by_token, token_axis, old.ndim)
      changed = keep * _apply_function(edit, old) + value
      new = jnp.where(where, changed.astype(old.dtype), old)
      x = new if queries == EVERY_TOKEN else x.at[index].set(new)
    return x

  def _value(
    self, edit: sites.Edit, shape: tuple[int, ...], token_axis: int
  ) -> tuple[jax.Array, Any]:
    """Returns an edit's value for this layer's tokens, and where it has one."""
    assert not edit.from_donor, "The donor's pass has not been run."
    given = {token_axis: edit.value_tokens, len(shape) - 1: edit.value_keys}
    places = {axis: given[axis] for axis in given if given[axis] is not None}
    stored = tuple(
      edit.value.shape[axis - len(shape)] if axis in places else size
      for axis, size in enumerate(shape)
    )
    value, has_value = self._select(edit, "value", stored), jnp.array(True)
    for axis, indices in places.items():
      value = jnp.take(value, indices, axis, mode="clip")
      has_value &= _along(indices >= 0, axis, len(shape))
    return value, has_value

  def _capture(self, name: str, x: jax.Array) -> None:
    for stack, queries in self.tokens.stacks.items():
      if (site := f"{stack}.{name}") in self.hooks.capture:
        self.record[site] = x[_index_tokens(name, queries)]

  def _tokens_with_roles(self, edit: sites.Edit) -> jax.Array:
    """Returns whether each query has one of an edit's roles."""
    roles = jnp.asarray(edit.roles)
    if roles.shape != (len(tokens_lib.Role),) or roles.dtype != bool:
      raise errors.UserError(
        f"The `roles` of an edit of {edit.site} must be a boolean for each of "
        f"the {len(tokens_lib.Role)} members of `tokens.Role`."
      )
    return roles[self.tokens.query_roles]

  def _select(
    self, edit: sites.Edit, field: str, shape: tuple[int, ...]
  ) -> jax.Array:
    """Returns this step's and layer's part of one of an edit's arrays."""
    array = jnp.asarray(getattr(edit, field))
    whole = (*(position.length for position in self.positions), *shape)
    sizes = (1,) * (len(whole) - array.ndim) + array.shape
    if len(sizes) != len(whole) or any(
      size not in (1, full) for size, full in zip(sizes, whole, strict=True)
    ):
      raise errors.UserError(
        f"The `{field}` of an edit of {edit.site} has shape {array.shape}. It "
        f"must broadcast to that site's shape, {whole}."
      )
    array = array.reshape(sizes)
    for position in self.positions:
      array = array[0 if len(array) == 1 else position.at]
    return array


def _index_tokens(name: str, queries: slice) -> tuple[slice, ...]:
  """Indexes tokens of one layer's activation. Attention has heads first."""
  return (slice(None), queries) if name == "attention" else (queries,)


def _along(vector: jax.Array, axis: int, rank: int) -> jax.Array:
  """Makes a vector broadcast along one axis of an array."""
  return jnp.expand_dims(vector, [one for one in range(rank) if one != axis])


def _apply_function(edit: sites.Edit, x: jax.Array) -> jax.Array:
  if edit.function is None:
    return x
  result = edit.function(x)
  if getattr(result, "shape", None) != x.shape:
    returned = getattr(result, "shape", type(result).__name__)
    raise errors.UserError(
      f"The function that edits {edit.site} returns {returned}. Return an "
      f"array of the shape that it is given, {x.shape}."
    )
  return result


def _state_taps(
  taps: sites.Taps, x: jax.Array, tokens: Tokens
) -> policy.Record:
  """Returns the taps of the states between two layers, `[queries, width]`."""
  record = {"hidden": x} if taps.hidden else {}
  if taps.pooled:
    members = jnp.stack(
      [
        jnp.isin(tokens.query_roles, np.array([*roles]))
        for roles in taps.pooled
      ]
    )
    sums = jnp.matmul(members.astype(x.dtype), x, precision="highest")
    record["pooled"] = sums / members.sum(axis=1, keepdims=True)
  return record


def _attention_taps(
  taps: sites.Taps, weights: jax.Array, tokens: Tokens
) -> policy.Record:
  """Returns the taps of one layer's weights, `[heads, queries, keys]`."""
  heads = np.array(taps.heads) if taps.heads else slice(None)
  return {
    name: weights[:, queries][heads].mean(axis=0)
    for name, wanted, queries in [
      ("attention", taps.attention, tokens.action_queries),
      ("word_attention", taps.word_attention, tokens.prompt_queries),
    ]
    if wanted and queries is not None
  }
