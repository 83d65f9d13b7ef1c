"""The one forward call: a batch of frames, each under its own condition.

Rollouts, the server and open-loop runs all hand `Query`s to an `Actor`, which
applies their conditions.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import errors
from vlatrace_jax import layouts
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.runtime import batching
from vlatrace_jax.runtime import calls as calls_lib
from vlatrace_jax.runtime import device_images
from vlatrace_jax.runtime import donors
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import workers

_ATTENTION = "attention"  # The key of that tap in a record.


class AttentionAverage(NamedTuple):
  """What recorded attention is averaged over. Empty stands for all.

  Attributes:
    heads: Attention heads.
    steps: Denoising steps.
  """

  heads: tuple[int, ...] = ()
  steps: tuple[int, ...] = ()

  @classmethod
  def from_settings(cls, settings: Mapping[str, Any]) -> "AttentionAverage":
    """Reads what `recording.Attention.resolve` returns, which may be empty."""
    return cls(
      heads=tuple(settings.get("heads", ())),
      steps=tuple(settings.get("denoising_steps", ())),
    )


class Row(NamedTuple):
  """One query's arguments of `Actor.program`. It has a seed or else noise."""

  inputs: policy_lib.Inputs
  hooks: sites.Hooks
  seed: Any
  noise: Any
  donor_inputs: policy_lib.Inputs | None = None
  donor_hooks: sites.Hooks | None = None


class _Launched(NamedTuple):
  """The calls that answer some queries, which may still be running.

  Attributes:
    rows: Each query's first pass, by the query's index.
    calls: They return those passes' chunks and records.
    second_calls: The same for second passes whose actions are mixed in.
    weights: The share of the first pass in each chunk, `[queries, 1, 1]`.
  """

  rows: dict[int, Row]
  calls: list[batching.Call]
  second_calls: list[batching.Call]
  weights: np.ndarray


class Actor:
  """Runs a policy in batches of one fixed size, on every device.

  An episode's arithmetic then depends on neither the number of environments
  nor its neighbours, and one program serves every knockout.

  Attributes:
    policy: The model.
    description: Its description.
    capabilities: Which of the optional methods it has.
    layout: Says which token is where in some inputs, for a built-in policy.
    program: Maps weights and a batch of `Row`s to normalized chunks and their
      records. It compiles once for each structure of hooks.
  """

  def __init__(
    self,
    policy: policy_lib.Policy,
    batch_size: int | None = None,
    *,
    attention_average: AttentionAverage | None = None,
    second_policy: policy_lib.Policy | None = None,
  ):
    """Prepares the programs, which compile when they are first used.

    Args:
      policy: The model.
      batch_size: Rows in one call, on each replica.
      attention_average: What is averaged for a query's `listener`.
      second_policy: The checkpoint that some conditions' second passes use.
    """
    if not policy.description.acts:
      name = policy.description.origins.get("checkpoint", "This checkpoint")
      raise errors.UserError(
        f"{name} is a vision-language model that has not learned to act. Name "
        "a later stage as --checkpoint."
      )
    self.policy, self.description = policy, policy.description
    self.capabilities = policy_lib.capabilities(policy)
    self.layout = layouts.Layouts(policy)
    self._shared = calls_lib.Shared(policy, self.layout, self._capture)
    self._average = attention_average or AttentionAverage()
    self._runner = batching.Runner(policy, batch_size)
    self._second_actor = None
    if second_policy is not None:
      self._second_actor = Actor(second_policy, batch_size)
    self.program = self._runner.compile(self._forward)
    self._joint_program = functools.cache(self._compile_joint)
    self._word_attention = jax.jit(self._attend_from_words)
    self._direct = cast(policy_lib.DirectPolicy, policy)
    self._tokenize = functools.cache(lambda text: self._direct.tokenize(text))
    self._to_env_on_device = jax.jit(self._to_env_where)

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

  @property
  def left_out(self) -> dict[str, list[str]]:
    """What interventions could not do, by their conditions' labels."""
    reported = self._shared.left_out
    return {label: sorted(reported[label]) for label in sorted(reported)}

  def release(self) -> None:
    """Frees the replicas' weights, until they are needed again."""
    self._shared.warn_again()
    self._runner.release()
    if self._second_actor:
      self._second_actor.release()

  def act(self, queries: Sequence[querying.Query]) -> list[np.ndarray]:
    """Returns each query's chunk of actions, in the environment's units."""
    return self.start(queries)() if queries else []

  def run(self, queries: Sequence[querying.Query]) -> list[querying.Output]:
    """Does what `act` does, and returns what the queries capture as well."""
    return self._start_on_host(queries)() if queries else []

  def normalized_actions(self, queries: Sequence[querying.Query]) -> np.ndarray:
    """Returns chunks as `decode` gives them, `[queries, horizon, values]`."""
    launched = self._launch(dict(enumerate(queries)), images=None)
    return self._chunks(launched, _gather_on_host)

  def start(
    self, queries: Sequence[querying.Query]
  ) -> Callable[[], list[np.ndarray]]:
    """Begins what `act` does, and returns a function that finishes it."""
    finish = self._start_on_host(queries)
    return lambda: [output.actions for output in finish()]

  def takes_device_images(self, image_size: int, slots: int) -> bool:
    """Returns whether a `DeviceEnv`'s images can go to `start_on_device`."""
    replicas = len(self.devices)
    return (
      image_size == self.description.direct_image_size
      and replicas == jax.local_device_count()
      and slots % replicas == 0
    )

  def start_on_device(
    self,
    queries: Mapping[int, querying.Query],
    images: jax.Array,
    instance_masks: jax.Array | None = None,
  ) -> Callable[[], jax.Array]:
    """Like `start` for a `DirectPolicy`, but fetches only what listeners need.

    Args:
      queries: Some slots' requests. A frame without images stands for its
        slot's. It must have them if the query `needs_images_on_host`.
      images: What `env.DeviceEnv.look` returned.
      instance_masks: Those of the images, if any condition needs them.

    Returns:
      A function that returns a chunk for every slot, which is zero where there
      was no query.
    """
    edits = {}
    for slot, query in queries.items():
      if not query.frame.images:
        assert not query.needs_images_on_host, "Fetch this frame first."
        if query.device_edit:
          edits[slot] = query.device_edit
    images = device_images.edit(
      edits, *devices.split_rows((images, instance_masks))
    )
    launched = self._launch(queries, images)
    asked = np.isin(np.arange(len(images)), list(queries))

    def to_env() -> jax.Array:
      chunks = self._chunks(launched, self._runner.gather_on_device)
      return self._to_env_on_device(chunks, asked)

    # A device works in order: later, this would queue behind the next group.
    wait = devices.launch(to_env)

    def finish() -> jax.Array:
      _deliver_records(queries, launched)
      return wait()

    return finish

  def inputs(self, frame: observations.Frame) -> policy_lib.Inputs:
    """Prepares a frame as it is. Images that are on the device stay there."""
    text = frame.instruction or ""
    if frame.images:
      images = policy_lib.images_of(frame, self.description)
      inputs = self.policy.prepare(text, images, frame.state)
    else:
      inputs = policy_lib.Inputs(None, *self._tokenize(text))
    if frame.instruction is None and self.capabilities.drops_prompt:
      dropper = cast(policy_lib.PromptDropper, self.policy)
      return dropper.without_language(inputs)
    return inputs

  def row(self, query: querying.Query) -> Row:
    """Returns the arguments of a query's first pass."""
    return self._rows([query])[0]

  def attend_from_words(self, query: querying.Query) -> jax.Array:
    """Returns the prompt's attention, `[layers, slots, keys]`."""
    return self._word_attention(self.policy.weights, self.row(query))

  def _inputs_of_all(
    self, frames: Sequence[observations.Frame]
  ) -> list[policy_lib.Inputs]:
    has_images = any(frame.images for frame in frames)
    if has_images and workers.is_thread_safe(self.policy):
      return workers.map_in_order(self.inputs, frames)
    return list(map(self.inputs, frames))

  def _rows(self, queries: Sequence[querying.Query]) -> list[Row]:
    passes = [*queries, *(query.donor for query in queries if query.donor)]
    querying.show_on_workers(passes)
    prepared = self._inputs_of_all([query.shown for query in passes])
    inputs = dict(zip(passes, prepared, strict=True))
    return [self._row(query, inputs) for query in queries]

  def _row(
    self,
    query: querying.Query,
    prepared: Mapping[querying.Query, policy_lib.Inputs],
  ) -> Row:
    inputs, donor_inputs, donor_hooks = prepared[query], None, None
    if query.donor is not None:
      donor_inputs = prepared[query.donor]
      donor_hooks = self._hooks(query.donor, donor_inputs, donor_inputs=None)
    hooks = self._hooks(query, inputs, donor_inputs)
    if query.capture:
      hooks = hooks.replace(capture=query.capture)
    if query.listener:
      taps = sites.Taps(attention=True, heads=self._average.heads)
      hooks = hooks.replace(taps=taps)
    seed = query.noise_seed if query.noise is None else None
    return Row(inputs, hooks, seed, query.noise, donor_inputs, donor_hooks)

  def _hooks(
    self,
    query: querying.Query,
    inputs: policy_lib.Inputs,
    donor_inputs: policy_lib.Inputs | None,
  ) -> sites.Hooks:
    """Returns what a query's condition does in a pass on some inputs."""
    if not query.active.acts_on_calls:
      return query.active.hooks
    call = calls_lib.Call(
      shared=self._shared,
      label=query.condition.label,
      index=query.index,
      scene=query.seeded_scene,
      inputs=inputs,
      donor_inputs=donor_inputs,
    )
    return query.active.hooks_for(call)

  def _capture(
    self, frames: Sequence[observations.Frame], site: str
  ) -> Iterator[tuple[policy_lib.Inputs, np.ndarray]]:
    """Implements `calls.Capture`, a batch at a time."""
    baseline = building.parse("baseline", self.description.stack)
    queries = [
      querying.Query(
        frame,
        baseline,
        querying.noise_seed(0, "", 0, index, 0),
        capture=(site,),
      )
      for index, frame in enumerate(frames)
    ]
    size = self.batch_size * len(self.devices)
    for first in range(0, len(queries), size):
      for output in self.run(queries[first : first + size]):
        yield output.inputs, output.activations[site]

  def _start_on_host(
    self, queries: Sequence[querying.Query]
  ) -> Callable[[], list[querying.Output]]:
    by_index = dict(enumerate(queries))
    launched = self._launch(by_index, images=None)

    def finish() -> list[querying.Output]:
      activations = _deliver_records(by_index, launched)
      chunks = self._chunks(launched, _gather_on_host)
      return [
        querying.Output(
          # An intervention may mislead the policy about the state, but actions
          # are converted with the real one.
          actions=self.policy.to_env(chunks[index], query.frame.state),
          activations=activations.get(index, {}),
          inputs=launched.rows[index].inputs,
        )
        for index, query in by_index.items()
      ]

    return finish

  def _launch(
    self, queries: Mapping[int, querying.Query], images: Any
  ) -> _Launched:
    """Sorts the queries' passes by program, and starts each program."""
    for query in queries.values() if images is None else ():
      if not query.frame.images:
        raise errors.UserError(
          "A frame has no images. Give those of the cameras "
          f"{', '.join(self.description.cameras)}."
        )
    rows = dict(zip(queries, self._rows([*queries.values()]), strict=True))
    count = len(queries) if images is None else len(images)
    weights = np.ones((count, 1, 1), np.float32)
    plain_rows = dict(rows)
    second_rows: dict[Actor, dict] = collections.defaultdict(dict)
    joint_rows: dict[tuple[Actor, Any], dict] = collections.defaultdict(dict)
    for index, second, inputs in self._second_passes(queries):
      query, actor, hooks = queries[index], self._actor_of(second), second.hooks
      if hooks is query.active.hooks:
        hooks = actor._hooks(query, inputs, rows[index].donor_inputs)
      if second.joint is None:
        weights[index] = second.weight
        second_rows[actor][index] = rows[index]._replace(
          inputs=inputs, hooks=hooks
        )
      else:
        joint_rows[actor, second.joint][index] = (
          *plain_rows.pop(index),
          inputs,
          hooks,
          np.float32(second.weight),
        )

    replicas = {index: query.replica for index, query in queries.items()}
    calls = self._runner.start(
      self.program, self.weights, plain_rows, replicas, images
    )
    for (actor, joint), some_rows in joint_rows.items():
      program, both_weights = (
        self._joint_program(joint),
        (self.weights, actor.weights),
      )
      calls += self._runner.start(
        program, both_weights, some_rows, replicas, images
      )
    second_calls = []
    for actor, some_rows in second_rows.items():
      second_calls += actor._runner.start(
        actor.program, actor.weights, some_rows, replicas, images
      )
    return _Launched(rows, calls, second_calls, weights)

  def _second_passes(
    self, queries: Mapping[int, querying.Query]
  ) -> Iterator[tuple[int, base.SecondPass, policy_lib.Inputs]]:
    """Yields the index of each query that has one, the pass and its inputs."""
    by_actor: dict[Actor, dict] = collections.defaultdict(dict)
    for index, query in queries.items():
      if second := query.active.second_pass(query.shown, self.capabilities):
        by_actor[self._actor_of(second)][index] = second
    for actor, passes in by_actor.items():
      inputs = actor._inputs_of_all([one.frame for one in passes.values()])
      yield from zip(passes, passes.values(), inputs, strict=True)

  def _actor_of(self, second: base.SecondPass) -> "Actor":
    if not second.uses_second_policy:
      return self
    if self._second_actor is None:
      raise errors.UserError(
        "This condition needs a second checkpoint, and none was given."
      )
    return self._second_actor

  def _chunks(self, launched: _Launched, gather: Callable[..., Any]) -> Any:
    """Returns every query's normalized chunk, with any second pass mixed in."""
    count = len(launched.weights)
    first = gather([call.part(0) for call in launched.calls], count)
    if not launched.second_calls:
      return first
    second = gather([call.part(0) for call in launched.second_calls], count)
    return policy_lib.mix(first, second, launched.weights)

  def _compile_joint(self, joint: base.JointForward) -> Any:
    def forward(
      weights: tuple[Any, Any],
      inputs: policy_lib.Inputs,
      hooks: sites.Hooks,
      seed: jax.Array | None,
      given_noise: jax.Array | None,
      donor_inputs: policy_lib.Inputs | None,
      donor_hooks: sites.Hooks | None,
      second_inputs: policy_lib.Inputs,
      second_hooks: sites.Hooks,
      weight: jax.Array,
    ) -> tuple[jax.Array, policy_lib.Record]:
      first = Row(inputs, hooks, seed, given_noise, donor_inputs, donor_hooks)
      second = first._replace(inputs=second_inputs, hooks=second_hooks)
      chunk, record = joint(
        self.policy,
        self._pass(weights[0], first),
        self._pass(weights[1], second),
        self._noise(seed, given_noise),
        weight,
      )
      return chunk, self._requested(record, hooks)

    return self._runner.compile(forward)

  # The methods below are traced, and all but the last are for one row.

  def _forward(
    self, weights: Any, *arguments: Any
  ) -> tuple[jax.Array, policy_lib.Record]:
    row = Row(*arguments)
    _, inputs, hooks = self._pass(weights, row)
    context, encoded = policy_lib.encode(self.policy, weights, inputs, hooks)
    chunk, decoded = policy_lib.decode(
      self.policy, weights, context, self._noise(row.seed, row.noise), hooks
    )
    return chunk, self._requested({**encoded, **decoded}, hooks)

  def _pass(self, weights: Any, row: Row) -> base.Pass:
    """Returns a row's pass, once any donor of its edits has run."""
    hooks = row.hooks
    if row.donor_inputs is not None and row.donor_hooks is not None:
      donor = base.Pass(weights, row.donor_inputs, row.donor_hooks)
      same_noise = self._noise(row.seed, row.noise)
      hooks = donors.fill_in(self.policy, hooks, donor, same_noise)
    return base.Pass(weights, row.inputs, hooks)

  def _noise(self, seed: Any, given: jax.Array | None) -> jax.Array:
    return (
      querying.noise(seed, self.description.noise_shape)
      if given is None
      else given
    )

  def _requested(
    self, record: policy_lib.Record, hooks: sites.Hooks
  ) -> policy_lib.Record:
    """Keeps the captures, and the attention as listeners take it."""
    kept = {site: record[site] for site in hooks.capture}
    if hooks.taps.attention:
      attention = record[_ATTENTION].mean(axis=-2)  # Over the action queries.
      if self.description.denoising_steps:
        steps = np.array(self._average.steps or range(len(attention)))
        attention = attention[steps].mean(axis=0)
      kept[_ATTENTION] = attention
    return kept

  def _attend_from_words(self, weights: Any, row: Row) -> jax.Array:
    _, inputs, hooks = self._pass(weights, row)
    # The chosen heads are those of the action queries' transformer.
    heads = () if self.description.stack.encoder else self._average.heads
    hooks = hooks.replace(taps=sites.Taps(word_attention=True, heads=heads))
    _, record = policy_lib.encode(self.policy, weights, inputs, hooks)
    return record["word_attention"]

  def _to_env_where(self, chunks: jax.Array, asked: jax.Array) -> jax.Array:
    actions = self._direct.to_env_on_device(chunks)
    return jnp.where(asked[:, None, None], actions, 0)


def one_for_each(
  policies: Mapping[str, policy_lib.Policy],
  batch_size: int | None,
  attention_average: AttentionAverage | None = None,
  second_policy: policy_lib.Policy | None = None,
) -> dict[str, Actor]:
  """Returns an actor for each suite. Those of one policy share its programs."""
  actors: dict[int, Actor] = {}
  for suite, policy in policies.items():
    if id(policy) not in actors:
      actors[id(policy)] = Actor(
        policy,
        batch_size,
        attention_average=attention_average,
        second_policy=policy_lib.for_suite(second_policy, suite),
      )
  return {suite: actors[id(policy)] for suite, policy in policies.items()}


def _gather_on_host(calls: Sequence[batching.Call], count: int) -> np.ndarray:
  """Puts results at their rows of `count` zeros."""
  by_row = batching.fetch(calls)
  zeros = np.zeros_like(next(iter(by_row.values())))
  return np.stack([by_row.get(row, zeros) for row in range(count)])


def _deliver_records(
  queries: Mapping[int, querying.Query], launched: _Launched
) -> dict[int, dict[str, np.ndarray]]:
  """Calls the listeners, and returns each query's captures if it has any."""
  records: dict[int, Any] = {}
  for call in launched.calls:
    # The rows of a call share the structure of their hooks.
    first = queries[int(call.rows.max())]
    if first.listener or first.capture:
      batch = call.wait()[1]
      if first.reduce:
        filled = np.where(call.rows < 0, call.rows.max(), call.rows).tolist()
        inputs = [launched.rows[index].inputs for index in filled]
        batch = first.reduce(batch, inputs)
      batch = jax.device_get(batch)
      for place, index in enumerate(call.rows.tolist()):
        if index in queries:
          records[index] = {name: batch[name][place] for name in batch}
  for index, record in records.items():
    if listener := queries[index].listener:
      listener(launched.rows[index].inputs, record.pop(_ATTENTION))
  return records
