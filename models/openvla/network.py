"""OpenVLA's network: Prismatic generates an action as seven greedy tokens."""

from collections.abc import Callable, Sequence
import dataclasses
from typing import Any, NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import decoder
from vlatrace_jax.models import layers
from vlatrace_jax.models import transformer
from vlatrace_jax.models.openvla import backbone

Role = tokens.Role

ACTION_WIDTH = 7
_FED = ACTION_WIDTH - 1  # The last action token is never an input.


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
    self, inputs: policy.Inputs, hooks: sites.Hooks
  ) -> tuple[Context, policy.Record]:
    """Runs the prefill. See `Policy.encode`."""
    roles = backbone.prefix_roles(self.config.backbone, inputs)
    last = jnp.sum(roles != Role.PADDING) - 1
    final, cache, record = self.backbone.run(
      self.backbone.embed(inputs),
      roles,
      hooks,
      stacks={"prefix": transformer.EVERY_TOKEN},
      action_queries=last[None],
      prompt_queries=backbone.word_slots(inputs, len(roles)),
      outputs=last[None],
    )
    words = jnp.sum(inputs.text_roles != Role.PADDING)
    end = jnp.asarray(inputs.token_ids)[words + jnp.arange(-ACTION_WIDTH, 0)]
    context = Context(
      cache=cache,
      roles=roles,
      readout=final[0],
      prompt_end=end,
      attention=record.pop("attention", None),
    )
    return context, record

  def follow(
    self, context: Context, ids: jax.Array, hooks: sites.Hooks
  ) -> tuple[jax.Array, policy.Record]:
    """Returns the state that each action token is read from, given the earlier.

    Args:
      context: What `encode` returned.
      ids: `[ACTION_WIDTH]`. Attention is causal, so a state depends only on the
        ids before its own.
      hooks: What to change and record.
    """
    final, _, record = self.backbone.run(
      self.backbone.embed_words(ids[:_FED]),
      jnp.concat([context.roles, jnp.full(_FED, Role.ACTION)]),
      hooks,
      stacks={"action": transformer.EVERY_TOKEN},
      action_queries=jnp.arange(_FED),
      earlier=(context.cache,),
    )
    return jnp.concat([context.readout[None], final]), record

  def decode(
    self, context: Context, noise: jax.Array, hooks: sites.Hooks
  ) -> tuple[jax.Array, policy.Record]:
    """Decodes greedily against the prefill's cache. See `Policy.decode`."""
    taps, unrecorded = hooks.taps, hooks.without_recording()
    ids = _greedy([(self, context)], unrecorded, lambda logits: logits)
    record: policy.Record = {}
    if taps.hidden or taps.attention or set(hooks.capture) & set(sites.ACTION):
      # One more pass, over the chosen tokens, repeats what each step computed.
      states, record = self.follow(context, ids, hooks)
      if taps.hidden:
        record |= {"token_ids": ids, "logits": self.logits(states)}
      if taps.attention:
        first = backbone.recorded(context.attention)
        first = jnp.pad(first, [(0, 0), (0, 0), (0, len(ids) - 1)])
        record["attention"] = jnp.concat([first, record["attention"]], axis=1)
    chunk = _chunk(self.config, context, ids)
    if hooks.knockout.blocked.dtype != bool:
      # An argmax has no gradient. For a soft mask, keep the chosen values but
      # give them the gradient of their expectation under the softmax.
      logits = self.logits(self.follow(context, ids, unrecorded)[0])
      values = to_values(self.config, jnp.arange(logits.shape[-1]))
      expected = (jax.nn.softmax(logits) * values).sum(axis=-1)
      chunk += expected - jax.lax.stop_gradient(expected)
    return chunk, record

  def step(
    self,
    context: Context,
    generated: decoder.Cache,
    ids: jax.Array,
    place: jax.Array,
    hooks: sites.Hooks,
  ) -> tuple[jax.Array, decoder.Cache]:
    """Feeds one action token, and scores every token as the next.

    Args:
      context: What `encode` returned.
      generated: The keys and values of the action tokens before it, in a slot
        for each that there can be.
      ids: `[ACTION_WIDTH]`, of which those after `place` do not matter.
      place: Which of them is fed.
      hooks: What to change.

    Returns:
      The logits, and `generated` with this token's slot filled.
    """
    if any(edit.site in sites.ACTION for edit in hooks.edits):
      # An edit is given all the action tokens at once, so all are fed.
      states, _ = self.follow(context, ids, hooks)
      return self.logits(states[place + 1]), generated

    # The token comes last among the keys, after any slots that are still empty.
    slots = jnp.where(jnp.arange(_FED - 1) < place, Role.ACTION, Role.PADDING)
    roles = jnp.concat([context.roles, slots, jnp.array([Role.ACTION])])
    if (blocked := hooks.blocked_tokens) is not None:
      own_row = jnp.asarray(blocked)[:, len(context.roles) + place, None]
      blocked = jnp.broadcast_to(own_row, blocked.shape)
    final, cache, _ = self.backbone.run(
      self.backbone.embed_words(ids[place][None]),
      roles,
      hooks.replace(blocked_tokens=blocked),
      stacks={"action": transformer.EVERY_TOKEN},
      action_queries=jnp.arange(1),
      earlier=(context.cache, generated),
    )
    is_own_slot = (jnp.arange(_FED - 1) == place)[:, None, None]
    generated = jax.tree.map(
      lambda own, old: jnp.where(is_own_slot, own, old), cache, generated
    )
    return self.logits(final[0]), generated


def decode_guided(
  weights: tuple[Network, Network],
  contexts: tuple[Context, Context],
  knockout: knockout_lib.Knockout,
  strength: jax.Array,
  *,
  blocked_tokens: jax.Array | None = None,
  edits: tuple[sites.Edit, ...] = (),
) -> jax.Array:
  """Implements `policy.TokenPolicy`. The hooks act in both branches."""
  hooks = sites.Hooks(knockout, blocked_tokens=blocked_tokens, edits=edits)
  ids = _greedy(
    list(zip(weights, contexts, strict=True)),
    hooks,
    lambda instructed, free: policy.mix(instructed, free, strength),
  )
  return _chunk(weights[0].config, contexts[0], ids)


def _greedy(
  branches: Sequence[tuple[Network, Context]],
  hooks: sites.Hooks,
  combine: Callable[..., jax.Array],
) -> jax.Array:
  """Returns the likeliest ids, by what `combine` makes of branches' logits."""

  def step(place: jax.Array, carry: Any) -> Any:
    ids, caches = carry
    stepped = [
      network.step(context, generated, ids, place, hooks)
      for (network, context), generated in zip(branches, caches, strict=True)
    ]
    logits, caches = zip(*stepped, strict=True)
    return ids.at[place + 1].set(_best(combine(*logits))), caches

  first = [network.logits(context.readout) for network, context in branches]
  ids = jnp.full(ACTION_WIDTH, _best(combine(*first)))
  caches = tuple(_empty_slots(context.cache) for _, context in branches)
  return jax.lax.fori_loop(0, _FED, step, (ids, caches))[0]


def _empty_slots(prefix: decoder.Cache) -> decoder.Cache:
  """Returns room for the action tokens that a later one attends to."""
  return jax.tree.map(
    lambda held: jnp.zeros_like(held[..., : _FED - 1, :, :]), prefix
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
