"""Calls a policy for many episodes, each with its own knockout and noise."""

from collections.abc import Callable, Mapping, Sequence
import functools
from typing import Any, NamedTuple, cast
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import conditions
from vlatrace_jax.runtime import batching

# Takes a query's inputs, and its action queries' attention, `[layers, keys]`.
Listener = Callable[[policy_lib.Inputs, np.ndarray], None]


class AttentionAverage(NamedTuple):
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
    noise_seed: What `noise_seed` returns, which decides the noise.
    guidance: Its guidance, if it has any.
    listener: Receives its attention, if that is wanted.
    replica: Which of `Actor.devices` runs it, if that matters.
  """

  instruction: str | None
  images: Any
  state: Any
  knockout: knockout_lib.Knockout
  noise_seed: np.ndarray
  guidance: conditions.Guidance | None = None
  listener: Listener | None = None
  replica: int | None = None


def noise_seed(
  seed: int, suite: str, task: int, trial: int, replan: int
) -> np.ndarray:
  """Names a call. Conditions are left out, so that they share their noise."""
  suite_number = zlib.crc32(suite.encode())
  return np.array([seed, suite_number, task, trial, replan], np.uint32)


def noise(noise_seed: Any, shape: tuple[int, ...]) -> jax.Array:
  """Draws a call's noise, whatever JAX's random settings are."""
  with jax.threefry_partitionable(True):
    key = jax.random.key(0, impl="threefry2x32")
    for part in noise_seed:
      key = jax.random.fold_in(key, part)
    return jax.random.normal(key, shape, np.float32)


class Actor:
  """Runs a policy in batches of one fixed size, on every device.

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
    watch: AttentionAverage | None = None,
    guide: policy_lib.Policy | None = None,
  ):
    """Prepares the programs, which compile when they are first used.

    Args:
      policy: The model.
      batch_size: Rows in one call, on each replica.
      watch: What is averaged for a query's `listener`.
      guide: The branch without language, if it is a checkpoint of its own.
    """
    if not policy.description.acts:
      name = policy.description.origins.get("checkpoint", "This checkpoint")
      raise errors.UserError(
        f"{name} is a vision-language model that has not learned to act. Name "
        "a later stage as --checkpoint."
      )
    self._runner = batching.Runner(policy, batch_size)
    self.description = policy.description
    self.policy, self.watch = policy, watch or AttentionAverage()
    self._guide = Actor(guide, batch_size) if guide else None
    self._from_words = jax.jit(self._attend_from_words)
    self.program = self._runner.compile(self._act_once)
    self._watching = self._runner.compile(self._watch_once)
    self._guiding = self._runner.compile(self._guide_once)
    self._direct = cast(policy_lib.DirectPolicy, policy)
    self._tokenize = functools.cache(lambda text: self._direct.tokenize(text))
    self._to_env = jax.jit(self._to_env_where)

  @property
  def batch_size(self) -> int:
    """Rows in one call, on each replica. A default may shrink to fit memory."""
    return self._runner.batch_size

  @functools.cached_property
  def devices(self) -> list[str]:
    """The name of each replica of the policy."""
    return devices.names(self._runner.mesh)

  @property
  def weights(self) -> Any:
    """What `program` takes first."""
    return self._runner.weights

  def release(self) -> None:
    """Frees the replicas' weights, until they are needed again."""
    self._runner.release()
    if self._guide:
      self._guide.release()

  def act(self, queries: Sequence[Query]) -> list[np.ndarray]:
    """Returns each query's chunk of simulator actions."""
    return self.start(queries)() if queries else []

  def start(self, queries: Sequence[Query]) -> Callable[[], list[np.ndarray]]:
    """Begins what `act` does, and returns a function that finishes it."""
    gather, tell_listeners = self._start(dict(enumerate(queries)), None)

    def finish() -> list[np.ndarray]:
      tell_listeners()
      return [
        self.policy.to_env(chunk, query.state)
        for chunk, query in zip(gather(), queries, strict=True)
      ]

    return finish

  def takes_directly(self, image_size: int, slots: int) -> bool:
    """Returns whether a `DeviceEnv`'s pictures can go to `start_directly`."""
    replicas = len(self.devices)
    return (
      image_size == self.description.direct_image_size
      and replicas == jax.local_device_count()
      and slots % replicas == 0
    )

  def start_directly(
    self, images: jax.Array, queries: Mapping[int, Query]
  ) -> Callable[[], jax.Array]:
    """Like `start` for a `DirectPolicy`, but fetches only what listeners need.

    Args:
      images: What `env.DeviceEnv.look` returned.
      queries: Some of its slots' requests.

    Returns:
      A function that returns a chunk for every slot, which is zero where there
      was no query.
    """
    asked = np.isin(np.arange(len(images)), list(queries))
    gather, tell_listeners = self._start(queries, devices.split_rows(images))
    # A device works in order: later, this would queue behind the next group.
    wait = devices.launch(lambda: self._to_env(gather(), asked))

    def finish() -> jax.Array:
      tell_listeners()
      return wait()

    return finish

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

  def _start(
    self, queries: Mapping[int, Query], images: Any
  ) -> tuple[Callable[[], Any], Callable[[], None]]:
    """Dispatches every call. Returns what gathers chunks, and attention."""
    is_autoregressive = isinstance(self.policy, policy_lib.TokenPolicy)
    replicas = {slot: query.replica for slot, query in queries.items()}
    plain, watched = {}, {}
    for slot, query in queries.items():
      if query.listener:
        watched[slot] = self._row(query)
      elif not (is_autoregressive and query.guidance):
        plain[slot] = self._row(query)

    def start(
      actor: Actor, program: Any, rows: Any, weights: Any = None
    ) -> Any:
      weights = actor._runner.weights if weights is None else weights
      return actor._runner.start(program, weights, rows, replicas, images)

    calls = start(self, self.program, plain)
    heard = start(self, self._watching, watched)
    calls += [call.part(0) for call in heard]
    count = len(queries) if images is None else len(images)
    unguided, strengths = [], np.ones((count, 1, 1), np.float32)
    for second, other in enumerate([self, self._guide]):
      free = {}
      for slot, query in queries.items():
        if query.guidance and query.guidance.second == second:
          strengths[slot] = query.guidance.weight
          free[slot] = cast(Actor, other)._row(query._replace(instruction=None))
      if other is None or not free:
        continue
      if is_autoregressive:
        rows = {
          slot: (self.inputs(queries[slot]), *row[:2], strengths[slot, 0, 0])
          for slot, row in free.items()
        }
        both = (self._runner.weights, other._runner.weights)
        calls += start(self, self._guiding, rows, both)
      else:
        unguided += start(other, other.program, free)

    def tell_listeners() -> None:
      attention = batching.fetch([call.part(1) for call in heard])
      for slot, weights in attention.items():
        cast(Listener, queries[slot].listener)(watched[slot][0], weights)

    def gather() -> Any:
      chunks = self._gather(calls, count, images is None)
      if not unguided:
        return chunks
      others = self._gather(unguided, count, images is None)
      return policy_lib.guide(chunks, others, strengths)

    return gather, tell_listeners

  def _row(self, query: Query) -> tuple[Any, ...]:
    return self.inputs(query), query.knockout, query.noise_seed

  def _gather(
    self, calls: Sequence[batching.Call], count: int, on_host: bool
  ) -> Any:
    """Returns `count` chunks. A later call's wins; without any, it is zero."""
    if not on_host:
      return self._runner.gather_on_device(calls, count)
    found = batching.fetch(calls)
    nothing = np.zeros_like(next(iter(found.values())))
    return np.stack([found.get(row, nothing) for row in range(count)])

  def _to_env_where(self, chunks: jax.Array, asked: jax.Array) -> jax.Array:
    actions = self._direct.to_env_on_device(chunks)
    return jnp.where(asked[:, None, None], actions, 0)

  def _act_once(
    self,
    weights: Any,
    inputs: policy_lib.Inputs,
    knockout: knockout_lib.Knockout,
    noise_seed: jax.Array,
  ) -> jax.Array:
    context, _ = self.policy.encode(weights, inputs, knockout)
    drawn = noise(noise_seed, self.description.noise_shape)
    return self.policy.decode(weights, context, drawn, knockout)[0]

  def _watch_once(
    self,
    weights: Any,
    inputs: policy_lib.Inputs,
    knockout: knockout_lib.Knockout,
    noise_seed: jax.Array,
  ) -> tuple[jax.Array, jax.Array]:
    taps = policy_lib.Taps(attention=True, heads=self.watch.heads)
    context, _ = self.policy.encode(weights, inputs, knockout, taps=taps)
    drawn = noise(noise_seed, self.description.noise_shape)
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
  watch: AttentionAverage | None = None,
  guide: policy_lib.Policy | None = None,
) -> dict[str, Actor]:
  """Returns an actor for each suite. Those of one policy share its programs."""
  actors: dict[int, Actor] = {}
  for suite, policy in policies.items():
    if id(policy) not in actors:
      second = guide and policy_lib.for_suite(guide, suite)
      actors[id(policy)] = Actor(policy, batch_size, watch=watch, guide=second)
  return {suite: actors[id(policy)] for suite, policy in policies.items()}
