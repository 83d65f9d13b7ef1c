"""Keeps the renderer, the policy and the physics busy at the same time.

Episodes go round in groups: while one group's pictures are drawn, the policy
works on a second, and a third is stepped. One thread does it all, since
rendering and JAX's programs run on once they are started. When a scene has no
more episodes to begin, the next one opens and fills the policy's batches.
"""

import collections
from collections.abc import Callable, Generator, Iterable, Iterator
import contextlib
from typing import Any

from vlatrace_jax import env
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime.rollout import episodes
from vlatrace_jax.runtime.rollout import slots as slots_lib

_GROUPS = 3
_MOST_OPEN_WORLDS = 2  # Each has its own rendering processes.

_Group = list[slots_lib.Slot]
_Drawing = dict[slots_lib.Slots, Callable[[], slots_lib.Seen]]


def play(
  actor: acting.Actor,
  suite: env.Suite,
  world: env.Env,
  waiting: Iterable[episodes.Episode],
  *,
  seed: int,
  max_steps: int,
) -> Generator[episodes.Round, None, None]:
  """Does what `play_scenes` does in one world, which is open and stays so."""
  scene = episodes.Scene(
    suite, lambda: contextlib.nullcontext(world), lambda _: waiting, max_steps
  )
  return play_scenes(actor, [scene], seed=seed)


def play_scenes(
  actor: acting.Actor, scenes: Iterable[episodes.Scene], *, seed: int
) -> Generator[episodes.Round, None, None]:
  """Plays every episode of some scenes.

  Args:
    actor: The policy.
    scenes: What to play. As many episodes run at once as one world has slots.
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
  """Every episode under way is ready, being drawn, or with the policy."""

  def __init__(
    self, actor: acting.Actor, scenes: Iterator[episodes.Scene], seed: int
  ):
    self._actor, self._scenes, self._seed = actor, scenes, seed
    self._open: dict[slots_lib.Slots, contextlib.ExitStack] = {}
    self._ready: _Group = []
    self._drawing: collections.deque[tuple[_Group, _Drawing]]
    self._asking: collections.deque[tuple[_Group, Callable[[], Any]]]
    self._drawing, self._asking = collections.deque(), collections.deque()
    self._loads: collections.Counter[int] = collections.Counter()
    self._begun: collections.Counter[int] = collections.Counter()

  @property
  def live(self) -> int:
    return self._loads.total()

  @property
  def under_way(self) -> float:
    return sum(
      sum(slot.steps for slot in it.live.values()) / it.max_steps
      for it in self._open
    )

  def close(self) -> None:
    with contextlib.ExitStack() as all_of_them:
      while self._open:
        all_of_them.push(self._open.popitem()[1])

  def refill(self) -> list[episodes.EpisodeResult]:
    """Begins episodes while there is room, and returns the unplayable ones."""
    unplayable = []
    while slots := self._with_room():
      replica = min(
        filter(slots.has_room, range(len(self._actor.devices))),
        key=lambda it: (self._loads[it], self._begun[it]),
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
    if group := self._next_group():
      worlds = dict.fromkeys(slot.owner for slot in group)
      looks = {w: w.look([it for it in group if it.owner is w]) for w in worlds}
      self._drawing.append((group, looks))
    # A stage keeps its newest group for as long as there is other work.
    if len(self._drawing) > bool(group):
      self._ask(*self._drawing.popleft())
    if len(self._asking) > bool(self._drawing):
      return self._execute(*self._asking.popleft())
    return []

  def settle(self, stepped: _Group) -> list[episodes.EpisodeResult]:
    """Ends the episodes that are over, and sends the others round again."""
    endings = []
    for slot in stepped:
      if ending := slot.owner.end(slot):
        endings.append(ending)
        self._loads[slot.replica] -= 1
      else:
        self._ready.append(slot)
    return endings

  def _with_room(self) -> slots_lib.Slots | None:
    """Returns where the next episode begins, opening and closing worlds."""
    for slots in [it for it in self._open if it.exhausted and not it.live]:
      self._open.pop(slots).close()
    if newest := next(reversed(self._open), None):
      if self.live >= newest.world.slots:
        return None
      if not newest.exhausted:
        return newest
      can_overlap = hasattr(newest.world, "steps_in_parts")
      if len(self._open) >= (_MOST_OPEN_WORLDS if can_overlap else 1):
        return None
    if (scene := next(self._scenes, None)) is None:
      return None
    with contextlib.ExitStack() as opening:
      world = opening.enter_context(scene.open())
      slots = slots_lib.Slots(self._actor, scene, world, self._seed)
      self._open[slots] = opening.pop_all()
    return slots

  def _next_group(self) -> _Group:
    if not self._ready:
      return []
    first, batch = self._ready[0].owner, self._actor.batch_size
    # Pictures on the device come as one array for each world.
    fitting = [
      slot
      for slot in self._ready
      if slot.owner is first or not (first.direct or slot.owner.direct)
    ]
    call = batch * len(self._actor.devices)
    quota = batch * max(1, first.world.slots // _GROUPS // call)
    if first.direct and not first.in_parts:
      quota = len(fitting)
    elif first.in_parts and (self._drawing or self._asking):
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

  def _ask(self, group: _Group, looks: _Drawing) -> None:
    seen = {slots: wait() for slots, wait in looks.items()}
    self._asking.append((group, _plan(self._actor, group, seen)))

  def _execute(self, group: _Group, wait: Callable[[], Any]) -> _Group:
    if group[0].owner.direct:
      group[0].owner.execute(group, wait())
      return group
    for slot, chunk in zip(group, wait(), strict=True):
      slot.chunk = chunk
    return [slot for slots in self._open for slot in slots.execute_chunks()]


def _plan(
  actor: acting.Actor,
  group: _Group,
  seen: dict[slots_lib.Slots, slots_lib.Seen],
) -> Callable[[], Any]:
  """Starts the policy on a group, and returns what waits for its chunks."""
  queries = [slot.owner.query(slot, seen[slot.owner]) for slot in group]
  if not group[0].owner.direct:
    return actor.start(queries)
  by_slot = {it.index: query for it, query in zip(group, queries, strict=True)}
  return actor.start_directly(seen[group[0].owner].images, by_slot)
