"""OpenVLA's network: Prismatic spells an action as seven greedy tokens."""

from collections.abc import Callable
import dataclasses
import functools
from typing import NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax import tokens
from vlatrace_jax.models import decoder
from vlatrace_jax.models import layers
from vlatrace_jax.models.openvla import backbone

Role = tokens.Role

ACTION_WIDTH = 7


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes.

  Attributes:
    backbone: The VLM's.
    pieces: The tokenizer's size. Action tokens count down from it.
    bin_edges: How many evenly spaced edges cut [-1, 1] into bins.
  """

  backbone: backbone.Config
  pieces: int
  bin_edges: int = 256


class Context(NamedTuple):
  """The prefill, as decoding sees it.

  Attributes:
    cache: Each layer's keys and values.
    roles: `[tokens]`.
    readout: The last prompt token's final state, which gives the first value.
    prompt_end: The prompt's last ids, `[ACTION_WIDTH]`.
    attention: The last prompt token's weights if recorded, `[layers, 1, keys]`.
  """

  cache: decoder.Cache
  roles: jax.Array
  readout: jax.Array
  prompt_end: jax.Array
  attention: jax.Array | None


class Network(nnx.Module):
  """The weights, and the forward pass for one example."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    self.backbone = backbone.Backbone(config.backbone, rngs=rngs)
    width = config.backbone.language.width
    self.head = layers.normal(rngs, (config.backbone.vocabulary, width), width)

  def logits(self, final: jax.Array) -> jax.Array:
    """Scores every token as the next one."""
    return precision.einsum("...d,vd->...v", final, self.head)

  def encode(
    self,
    inputs: policy.Inputs,
    knockout: knockout_lib.Knockout,
    blocked_tokens: jax.Array | None,
    taps: policy.Taps,
  ) -> tuple[Context, policy.Record]:
    """Runs the prefill. See `Policy.encode`."""
    roles = backbone.prefix_roles(self.config.backbone, inputs)
    last = jnp.sum(roles != Role.PADDING) - 1
    final, cache, record = self.backbone.run(
      self.backbone.embed(inputs),
      *(roles, knockout, blocked_tokens, taps),
      watched=last[None],
      words=backbone.word_slots(inputs, len(roles)),
    )
    words = jnp.sum(inputs.text_roles != Role.PADDING)
    end = jnp.asarray(inputs.token_ids)[words + jnp.arange(-ACTION_WIDTH, 0)]
    seen = record.pop("attention", None)
    return Context(cache, roles, final[last], end, seen), record

  def follow(
    self,
    context: Context,
    ids: jax.Array,
    knockout: knockout_lib.Knockout,
    blocked_tokens: jax.Array | None,
    taps: policy.Taps,
  ) -> tuple[jax.Array, policy.Record]:
    """Returns the state that each action token is read from, given the earlier.

    Args:
      context: What `encode` returned.
      ids: `[ACTION_WIDTH]`. Attention is causal, so a state depends only on the
        ids before its own.
      knockout: Edges to remove, by role.
      blocked_tokens: Edges to remove, by token.
      taps: What to record.
    """
    fed = ACTION_WIDTH - 1
    final, _, record = self.backbone.run(
      self.backbone.embed_words(ids[:fed]),
      jnp.concat([context.roles, jnp.full(fed, Role.ACTION)]),
      *(knockout, blocked_tokens, taps),
      watched=jnp.arange(fed),
      earlier=context.cache,
    )
    return jnp.concat([context.readout[None], final]), record

  def decode(
    self,
    context: Context,
    noise: jax.Array,
    knockout: knockout_lib.Knockout,
    blocked_tokens: jax.Array | None,
    taps: policy.Taps,
  ) -> tuple[jax.Array, policy.Record]:
    """Decodes greedily against the prefill's cache. See `Policy.decode`."""
    given = (knockout, blocked_tokens)
    ids = _greedy(
      self.logits(context.readout),
      functools.partial(self.logits_at, context, *given),
    )
    record: policy.Record = {}
    if taps.hidden or taps.attention:
      states, record = self.follow(context, ids, *given, taps)
      if taps.hidden:
        record |= {"token_ids": ids, "logits": self.logits(states)}
      if taps.attention:
        first = backbone.recorded(context.attention)
        first = jnp.pad(first, [(0, 0), (0, 0), (0, len(ids) - 1)])
        record["attention"] = jnp.concat([first, record["attention"]], axis=1)
    chunk = _chunk(self.config, context, ids)
    if knockout.blocked.dtype != bool:
      # A choice has no slope, so a soft mask gets that of the expected value.
      logits = self.logits(self.follow(context, ids, *given, policy.Taps())[0])
      values = to_values(self.config, jnp.arange(logits.shape[-1]))
      expected = (jax.nn.softmax(logits) * values).sum(axis=-1)
      chunk += expected - jax.lax.stop_gradient(expected)
    return chunk, record

  def logits_at(
    self,
    context: Context,
    knockout: knockout_lib.Knockout,
    blocked_tokens: jax.Array | None,
    place: jax.Array,
    ids: jax.Array,
  ) -> jax.Array:
    """Scores every token as the one at a place, given the earlier ids."""
    # Every step feeds all six slots. Reading the weights is what a step costs,
    # and the cache then never grows.
    given = (knockout, blocked_tokens, policy.Taps())
    return self.logits(self.follow(context, ids, *given)[0][place])


def decode_guided(
  weights: tuple[Network, Network],
  contexts: tuple[Context, Context],
  knockout: knockout_lib.Knockout,
  strength: jax.Array,
) -> jax.Array:
  """Implements `policy.TokenPolicy`."""
  branches = list(zip(weights, contexts, strict=True))

  def mixed(place: jax.Array, ids: jax.Array) -> jax.Array:
    instructed, free = (
      network.logits_at(context, knockout, None, place, ids)
      for network, context in branches
    )
    return policy.guide(instructed, free, strength)

  instructed, free = (it.logits(context.readout) for it, context in branches)
  ids = _greedy(policy.guide(instructed, free, strength), mixed)
  return _chunk(weights[0].config, contexts[0], ids)


def _greedy(
  first: jax.Array, later: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
  """Returns the likeliest ids, given the first logits and a way to the rest."""
  return jax.lax.fori_loop(
    1,
    ACTION_WIDTH,
    lambda place, ids: ids.at[place].set(_best(later(place, ids))),
    jnp.full(ACTION_WIDTH, _best(first)),
  )


def _chunk(config: Config, context: Context, ids: jax.Array) -> jax.Array:
  values = to_values(config, _as_generated(context.prompt_end, ids))
  return jnp.where((ids < 0).any(), jnp.nan, values)[None]


def to_values(config: Config, ids: jax.Array) -> jax.Array:
  """Returns the middle of each token's bin. A word counts as an end bin."""
  bins = config.bin_edges - 1
  return (jnp.clip(config.pieces - 1 - ids, 0, bins - 1) + 0.5) * 2 / bins - 1


def to_ids(config: Config, values: jax.Array) -> jax.Array:
  """Returns the token of the bin that each value lies in."""
  bins = config.bin_edges - 1
  index = jnp.clip(jnp.floor((values + 1) / 2 * bins), 0, bins - 1)
  return config.pieces - 1 - index.astype(jnp.int32)


def _best(logits: jax.Array) -> jax.Array:
  """Returns the likeliest token, or -1, since an argmax would hide a NaN."""
  return jnp.where(jnp.isfinite(logits).all(), logits.argmax(), -1)


def _as_generated(prompt_end: jax.Array, ids: jax.Array) -> jax.Array:
  """The original stops at an end token, and still reads its last seven ids."""
  ended = ids == backbone.END_TOKEN
  count = jnp.where(ended.any(), ended.argmax() + 1, len(ids))
  return jnp.concat([prompt_end, ids])[count + jnp.arange(len(ids))]
