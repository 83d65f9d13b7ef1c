"""Keeps the renderer, the policy and the physics busy at the same time.

Episodes go round in groups: while one group's images are rendered, the policy
works on a second, and a third is stepped. The calling thread only hands groups
on: images are drawn and prepared by workers, JAX's programs run on once they
are started, and LIBERO is stepped on a thread of its own. When a scene has no
more episodes to begin, the next one opens and fills the policy's batches.
"""

import collections
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
import contextlib
from typing import Any

from vlatrace_jax import env
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime.rollout import episodes
from vlatrace_jax.runtime.rollout import slots as slots_lib

_GROUPS = 3
_MOST_OPEN_ENVIRONMENTS = 2  # Each has its own rendering processes.

_Group = list[slots_lib.Slot]
_Rendering = dict[slots_lib.Slots, Callable[[], slots_lib.Rendered]]


def run(
  actor: acting.Actor,
  suite: env.Suite,
  environment: env.Env,
  waiting: Iterable[episodes.Episode],
  *,
  seed: int,
  max_steps: int,
) -> Generator[episodes.Round, None, None]:
  """Does what `run_scenes` does in one environment, which is left open."""
  scene = episodes.SceneEpisodes(
    suite=suite,
    open=lambda: contextlib.nullcontext(environment),
    episodes=lambda _: waiting,
    max_steps=max_steps,
  )
  return run_scenes(actor, [scene], seed=seed)


def run_scenes(
  actor: acting.Actor, scenes: Iterable[episodes.SceneEpisodes], *, seed: int
) -> Generator[episodes.Round, None, None]:
  """Rolls out every episode of some scenes.

  Args:
    actor: The policy.
    scenes: What to run. As many episodes run at once as an environment has
      slots.
    seed: Decides the policy's noise, with the suite, task, trial and replan.

  Yields:
    A round whenever some episodes have been stepped, or have ended.
  """
  with contextlib.closing(_Pipeline(actor, iter(scenes), seed)) as pipeline:
    while True:
      if unplayable := pipeline.refill():
        yield episodes.Round(unplayable, pipeline.under_way)
      if not pipeline.live:
        return
      if stepped := pipeline.advance():
        yield episodes.Round(pipeline.settle(stepped), pipeline.under_way)


class _Pipeline:
  """Between rounds, every episode under way is ready or with the policy."""

  def __init__(
    self,
    actor: acting.Actor,
    scenes: Iterator[episodes.SceneEpisodes],
    seed: int,
  ):
    self._actor, self._scenes, self._seed = actor, scenes, seed
    self._open: dict[slots_lib.Slots, contextlib.ExitStack] = {}
    self._ready: _Group = []
    self._inferring: collections.deque[tuple[_Group, Callable[[], Any]]]
    self._inferring = collections.deque()
    self._stepper = futures.ThreadPoolExecutor(1, thread_name_prefix="physics")
    # By replica: the episodes under way, and all that it has begun.
    self._loads: collections.Counter[int] = collections.Counter()
    self._begun: collections.Counter[int] = collections.Counter()

  @property
  def live(self) -> int:
    return self._loads.total()

  @property
  def under_way(self) -> float:
    return sum(
      sum(slot.steps for slot in slots.live.values()) / slots.max_steps
      for slots in self._open
    )

  def close(self) -> None:
    self._stepper.shutdown()  # After an error, a step may still be under way.
    with contextlib.ExitStack() as all_of_them:
      while self._open:
        all_of_them.push(self._open.popitem()[1])

  def refill(self) -> list[episodes.EpisodeResult]:
    """Begins episodes while there is room, and returns the unplayable ones."""
    unplayable = []
    while slots := self._with_room():
      replica = min(
        filter(slots.has_room, range(len(self._actor.devices))),
        key=lambda replica: (self._loads[replica], self._begun[replica]),
      )
      begun = slots.begin(replica)
      if isinstance(begun, slots_lib.Slot):
        self._ready.append(begun)
        self._loads[replica] += 1
        self._begun[replica] += 1
      elif begun is not None:
        unplayable.append(begun)
    return unplayable

  def advance(self) -> _Group:
    """Moves a group through each stage, and returns the slots that stepped."""
    group = self._next_group()
    rendering = {
      owner: owner.render([slot for slot in group if slot.owner is owner])
      for owner in dict.fromkeys(slot.owner for slot in group)
    }
    # The policy keeps its newest group for as long as there is other work.
    if len(self._inferring) <= bool(group):
      self._infer(group, rendering)
      return []
    oldest = self._inferring.popleft()
    if group and group[0].owner.on_device:  # Its images need no waiting for.
      self._infer(group, rendering)
      return self._start_stepping(*oldest)()
    finish_stepping = self._start_stepping(*oldest)
    self._infer(group, rendering)
    return finish_stepping()

  def settle(self, stepped: _Group) -> list[episodes.EpisodeResult]:
    """Ends the episodes that are over, and sends the others round again."""
    finished = []
    for slot in stepped:
      if result := slot.owner.end(slot):
        finished.append(result)
        self._loads[slot.replica] -= 1
      else:
        self._ready.append(slot)
    return finished

  def _with_room(self) -> slots_lib.Slots | None:
    """Returns where the next episode begins, and opens it if need be."""
    for slots in list(self._open):
      if slots.exhausted and not slots.live:
        self._open.pop(slots).close()
    if newest := next(reversed(self._open), None):
      if self.live >= newest.environment.slots:
        return None
      if not newest.exhausted:
        return newest
      can_overlap = newest.capabilities.can_overlap
      if len(self._open) >= (_MOST_OPEN_ENVIRONMENTS if can_overlap else 1):
        return None
    if (scene := next(self._scenes, None)) is None:
      return None
    with contextlib.ExitStack() as opening:
      environment = opening.enter_context(scene.open())
      slots = slots_lib.Slots(self._actor, scene, environment, self._seed)
      self._open[slots] = opening.pop_all()
    return slots

  def _next_group(self) -> _Group:
    if not self._ready:
      return []
    first, batch = self._ready[0].owner, self._actor.batch_size
    # Images on the device come as one array for each environment.
    fitting = [
      slot
      for slot in self._ready
      if slot.owner is first or not (first.on_device or slot.owner.on_device)
    ]
    # Each replica takes whole batches, about a third of the slots in all.
    rows_per_call = batch * len(self._actor.devices)
    quota = batch * max(1, first.environment.slots // _GROUPS // rows_per_call)
    if first.on_device and not first.capabilities.steps_in_parts:
      quota = len(fitting)
    elif first.capabilities.steps_in_parts and self._inferring:
      # More are on their way round, so a part of a batch can wait for them.
      waiting = collections.Counter(slot.replica for slot in fitting)
      quota = min(quota, max(waiting.values()) // batch * batch)
    taken: collections.Counter[int] = collections.Counter()
    group = []
    for slot in fitting:
      if taken[slot.replica] < quota:
        taken[slot.replica] += 1
        group.append(slot)
    chosen = set(group)
    self._ready = [slot for slot in self._ready if slot not in chosen]
    return group

  def _infer(self, group: _Group, rendering: _Rendering) -> None:
    if group:
      rendered = {slots: wait() for slots, wait in rendering.items()}
      wait_for_chunks = _start_policy(self._actor, group, rendered)
      self._inferring.append((group, wait_for_chunks))

  def _start_stepping(
    self, group: _Group, wait_for_chunks: Callable[[], Any]
  ) -> Callable[[], _Group]:
    """Executes a group's actions. The result gives the slots that stepped."""
    if group[0].owner.on_device:
      group[0].owner.execute(group, wait_for_chunks())
      return lambda: group
    for slot, chunk in zip(group, wait_for_chunks(), strict=True):
      slot.chunk = chunk

    def step() -> _Group:
      return [slot for slots in self._open for slot in slots.execute_chunks()]

    if all(map(_can_step_on_another_thread, self._open)):
      return self._stepper.submit(step).result
    stepped = step()
    return lambda: stepped


def _can_step_on_another_thread(slots: slots_lib.Slots) -> bool:
  # A video is drawn between steps, and only one thread may draw.
  is_filmed = any(slot.episode.viewer for slot in slots.live.values())
  return slots.capabilities.steps_on_any_thread and not is_filmed


def _start_policy(
  actor: acting.Actor,
  group: _Group,
  rendered: dict[slots_lib.Slots, slots_lib.Rendered],
) -> Callable[[], Any]:
  """Starts the policy on a group, and returns what waits for its chunks."""
  queries = [slot.owner.query(slot, rendered[slot.owner]) for slot in group]
  if not group[0].owner.on_device:
    return actor.start(queries)
  by_slot = {
    slot.index: query for slot, query in zip(group, queries, strict=True)
  }
  images, masks, _ = rendered[group[0].owner]
  return actor.start_on_device(by_slot, images, masks)
