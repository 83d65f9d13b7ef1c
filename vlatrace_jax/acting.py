"""Calls a policy for many episodes, each with its own knockout and noise."""

from collections.abc import Callable, Mapping, Sequence
import functools
from typing import Any, NamedTuple, cast
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import batching
from vlatrace_jax import conditions
from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy as policy_lib

# Takes a query's inputs, and its action queries' attention, `[layers, keys]`.
Listener = Callable[[policy_lib.Inputs, np.ndarray], None]


class Watch(NamedTuple):
  """What recorded attention is averaged over. Empty stands for all.

  Attributes:
    heads: Attention heads.
    steps: Denoising steps.
  """

  heads: tuple[int, ...] = ()
  steps: tuple[int, ...] = ()


class Query(NamedTuple):
  """One episode's request for actions.

  Attributes:
    instruction: The task's text, or None to act without language.
    images: One slot of `env.Observation.images`, or None on the device.
    state: One slot of `env.Observation.state`, likewise.
    knockout: The attention to remove.
    moment: What `moment` returns, which decides the noise.
    guidance: Its guidance, if it has any.
    listener: Receives its attention, if that is wanted.
  """

  instruction: str | None
  images: Any
  state: Any
  knockout: knockout_lib.Knockout
  moment: np.ndarray
  guidance: conditions.Guidance | None = None
  listener: Listener | None = None


def moment(
  seed: int, suite: str, task: int, trial: int, replan: int
) -> np.ndarray:
  """Names a call. Conditions are left out, so that they share their noise."""
  suite_number = zlib.crc32(suite.encode())
  return np.array([seed, suite_number, task, trial, replan], np.uint32)


def noise(moment: Any, shape: tuple[int, ...]) -> jax.Array:
  """Draws a call's noise, whatever JAX's random settings are."""
  with jax.threefry_partitionable(True):
    key = jax.random.key(0, impl="threefry2x32")
    for part in moment:
      key = jax.random.fold_in(key, part)
    return jax.random.normal(key, shape, np.float32)


class Actor:
  """Runs a policy in batches of one fixed size.

  An episode's arithmetic then depends on neither the number of environments
  nor its neighbours, and one program serves every knockout.

  Attributes:
    program: Maps weights and a batch of inputs, knockouts and moments to
      normalized chunks.
  """

  def __init__(
    self,
    policy: policy_lib.Policy,
    batch_size: int | None = None,
    *,
    watch: Watch | None = None,
    guide: policy_lib.Policy | None = None,
  ):
    """Prepares the programs, which compile when they are first used.

    Args:
      policy: The model.
      batch_size: Rows in one call.
      watch: What is averaged for a query's `listener`.
      guide: The branch without language, if it is a checkpoint of its own.
    """
    if not policy.description.acts:
      name = policy.description.origins.get("checkpoint", "This checkpoint")
      raise errors.UserError(
        f"{name} is a vision-language model that has not learned to act. Name "
        "a later stage as --checkpoint."
      )
    self.batch_size = batching.choose_batch_size(policy.description, batch_size)
    self.description = policy.description
    self.policy, self.watch = policy, watch or Watch()
    self._guide = Actor(guide, self.batch_size) if guide else None
    self._from_words = jax.jit(self._attend_from_words)
    self.program, self._watching, self._guiding = (
      jax.jit(functools.partial(batching.for_each_row, function))
      for function in (self._act_once, self._watch_once, self._guide_once)
    )
    self._direct = cast(policy_lib.DirectPolicy, policy)
    self._tokenize = functools.cache(lambda text: self._direct.tokenize(text))
    self._to_env = jax.jit(self._to_env_where)

  def act(self, queries: Sequence[Query]) -> list[np.ndarray]:
    """Returns each query's chunk of simulator actions."""
    chunks = self._guided(dict(enumerate(queries)), None)
    return [
      self.policy.to_env(chunk, query.state)
      for chunk, query in zip(chunks, queries, strict=False)
    ]

  def act_directly(
    self, images: jax.Array, queries: Mapping[int, Query]
  ) -> jax.Array:
    """Like `act` for a `DirectPolicy`, but fetches only what listeners need.

    Args:
      images: What `env.DeviceEnv.look` returned.
      queries: Some of its slots' requests.

    Returns:
      A chunk for every slot, which is zero where there was no query.
    """
    asked = np.isin(np.arange(len(images)), list(queries))
    return self._to_env(self._guided(queries, images), asked)

  def inputs(self, query: Query) -> policy_lib.Inputs:
    """Prepares a query. Pictures that are on the device stay there."""
    text, policy = query.instruction or "", self.policy
    if query.images is None:
      inputs = policy_lib.Inputs(None, *self._tokenize(text))
    else:
      inputs = policy.prepare(text, query.images, query.state)
    if query.instruction is None and isinstance(
      policy, policy_lib.PromptDropper
    ):
      return policy.without_language(inputs)
    return inputs

  def attend_from_words(self, query: Query) -> jax.Array:
    """Returns the prompt's attention, `[layers, slots, keys]`."""
    inputs = self.inputs(query)
    return self._from_words(self.policy.weights, inputs, query.knockout)

  def _attend_from_words(
    self,
    weights: Any,
    inputs: policy_lib.Inputs,
    knockout: knockout_lib.Knockout,
  ) -> jax.Array:
    # Heads are those of the action queries' transformer.
    heads = () if self.description.stack.encoder else self.watch.heads
    taps = policy_lib.Taps(word_attention=True, heads=heads)
    record = self.policy.encode(weights, inputs, knockout, taps=taps)[1]
    return record["word_attention"]

  def _guided(self, queries: Mapping[int, Query], images: Any) -> Any:
    """Returns normalized chunks, `[slots, steps, values]`."""
    count = len(queries) if images is None else len(images)
    chunks = self._predict(queries, images, count)
    for second, other in enumerate([self, self._guide]):
      strengths, free = np.ones(count, np.float32), {}
      for slot, query in queries.items():
        if query.guidance and query.guidance.second == second:
          strengths[slot] = query.guidance.weight
          free[slot] = query._replace(instruction=None, listener=None)
      if not free:
        continue
      assert other is not None
      if isinstance(self.policy, policy_lib.TokenPolicy):
        rows = {
          slot: (
            *(self.inputs(queries[slot]), other.inputs(query)),
            *(query.knockout, strengths[slot]),
          )
          for slot, query in free.items()
        }
        weights = (self.policy.weights, other.policy.weights)
        parts = self._start(self._guiding, weights, rows, images)
        chunks = batching.gather(parts, count, images is None, chunks)
      else:
        unguided = other._predict(free, images, count)
        chunks = policy_lib.guide(chunks, unguided, strengths[:, None, None])
    return chunks

  def _predict(
    self, queries: Mapping[int, Query], images: Any, count: int
  ) -> Any:
    rows: tuple[dict, dict] = ({}, {})
    for slot, query in queries.items():
      row = (self.inputs(query), query.knockout, query.moment)
      rows[query.listener is not None][slot] = row
    # Every batch is dispatched before the first is awaited.
    parts = self._start(self.program, self.policy.weights, rows[0], images)
    watched = self._start(self._watching, self.policy.weights, rows[1], images)
    for slots, (chunks, attention) in watched:
      parts.append((slots, chunks))
      heard = dict(zip(slots.tolist(), np.asarray(attention), strict=True))
      for slot, weights in heard.items():
        cast(Listener, queries[slot].listener)(rows[1][slot][0], weights)
    return batching.gather(parts, count, images is None)

  def _start(
    self, program: Callable, weights: Any, rows: Mapping, images: Any
  ) -> list[tuple[np.ndarray, Any]]:
    running = []
    for slots, batch in batching.batches(rows, self.batch_size):
      if images is not None:
        pictures = batching.take(images, slots)
        batch = [
          it._replace(images=pictures)
          if isinstance(it, policy_lib.Inputs)
          else it
          for it in batch
        ]
      running.append((slots, program(weights, *batch)))
    return running

  def _to_env_where(self, chunks: jax.Array, asked: jax.Array) -> jax.Array:
    actions = self._direct.to_env_on_device(chunks)
    return jnp.where(asked[:, None, None], actions, 0)

  def _act_once(
    self,
    weights: Any,
    inputs: policy_lib.Inputs,
    knockout: knockout_lib.Knockout,
    moment: jax.Array,
  ) -> jax.Array:
    context, _ = self.policy.encode(weights, inputs, knockout)
    drawn = noise(moment, self.description.noise_shape)
    return self.policy.decode(weights, context, drawn, knockout)[0]

  def _watch_once(
    self,
    weights: Any,
    inputs: policy_lib.Inputs,
    knockout: knockout_lib.Knockout,
    moment: jax.Array,
  ) -> tuple[jax.Array, jax.Array]:
    taps = policy_lib.Taps(attention=True, heads=self.watch.heads)
    context, _ = self.policy.encode(weights, inputs, knockout, taps=taps)
    drawn = noise(moment, self.description.noise_shape)
    chunk, record = self.policy.decode(
      weights, context, drawn, knockout, taps=taps
    )
    attention = record["attention"].mean(axis=-2)
    if self.description.denoising_steps:
      steps = np.array(self.watch.steps or range(len(attention)))
      attention = attention[steps].mean(axis=0)
    return chunk, attention

  def _guide_once(
    self,
    weights: tuple[Any, Any],
    instructed: policy_lib.Inputs,
    free: policy_lib.Inputs,
    knockout: knockout_lib.Knockout,
    strength: jax.Array,
  ) -> jax.Array:
    contexts = (
      self.policy.encode(weights[0], instructed, knockout)[0],
      self.policy.encode(weights[1], free, knockout)[0],
    )
    policy = cast(policy_lib.TokenPolicy, self.policy)
    return policy.decode_guided(weights, contexts, knockout, strength)


def one_for_each(
  policies: Mapping[str, policy_lib.Policy],
  batch_size: int | None,
  watch: Watch | None = None,
  guide: policy_lib.Policy | None = None,
) -> dict[str, Actor]:
  """Returns an actor for each suite. Those of one policy share its programs."""
  actors: dict[int, Actor] = {}
  for suite, policy in policies.items():
    if id(policy) not in actors:
      second = guide and policy_lib.for_suite(guide, suite)
      actors[id(policy)] = Actor(policy, batch_size, watch=watch, guide=second)
  return {suite: actors[id(policy)] for suite, policy in policies.items()}
