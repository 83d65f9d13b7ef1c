"""Plays episodes in a batch of slots, refilling each as its episode ends."""

from collections.abc import Callable, Iterable, Iterator
import dataclasses
import functools
from typing import Any, NamedTuple, cast

import numpy as np

from vlatrace_jax import acting
from vlatrace_jax import conditions
from vlatrace_jax import env
from vlatrace_jax import policy
from vlatrace_jax.behaviour import briefs
from vlatrace_jax.behaviour import masking

Viewer = Callable[[np.ndarray], None]
Observer = Callable[[int, acting.Query], None]
Listener = Callable[[int, np.ndarray, policy.Inputs, np.ndarray], None]


@dataclasses.dataclass(frozen=True)
class Episode:
  """An episode to play.

  Attributes:
    condition: What is done to the policy.
    task: The task's number in its suite.
    trial: Which of its starts.
    viewer: If given, receives the policy's cameras at the start and after
      every step, `[cameras, height, width, 3]`.
    brief: The task as an edit has left it, if one has.
    observers: At each replan they receive the step, and the policy's query with
      its pictures and state.
    listener: At each replan it receives the step, the instance masks, and what
      an `acting.Listener` does.
  """

  condition: conditions.Condition
  task: int
  trial: int
  viewer: Viewer | None = None
  brief: briefs.Brief | None = None
  observers: tuple[Observer, ...] = ()
  listener: Listener | None = None


class Ending(NamedTuple):
  """How an episode ended.

  Attributes:
    episode: Which one.
    outcome: `success`, `failure` or `error`.
    steps: How many actions were executed.
    hand: The hand's last sound position, `[3]`.
    error: What went wrong, if anything did.
    verdict: What it touched and reached, if its world says.
  """

  episode: Episode
  outcome: str
  steps: int
  hand: np.ndarray
  error: str
  verdict: briefs.Verdict | None = None


class Round(NamedTuple):
  """What one replan brought.

  Attributes:
    endings: The episodes that ended.
    under_way: The other episodes' steps, in units of the step limit.
  """

  endings: list[Ending]
  under_way: float


@dataclasses.dataclass
class _Slot:
  episode: Episode
  cover: masking.Cover
  steps: int = 0
  ended: bool = False
  error: str = ""

  @property
  def needs_masks(self) -> bool:
    return bool(self.episode.condition.mask or self.episode.listener)


def play(
  actor: acting.Actor,
  suite: env.Suite,
  world: env.Env,
  episodes: Iterable[Episode],
  *,
  seed: int,
  max_steps: int,
) -> Iterator[Round]:
  """Plays episodes of the tasks that `world` was opened for.

  Args:
    actor: The policy.
    suite: The tasks.
    world: Their scene.
    episodes: What to play. Each is drawn when a slot is free for it.
    seed: Decides the policy's noise, with the task, trial and replan.
    max_steps: After how many actions an episode fails.

  Yields:
    A round after each replan.
  """
  cameras = actor.description.cameras
  replan_steps = actor.description.replan_steps
  waiting = iter(episodes)
  live: dict[int, _Slot] = {}
  while True:
    endings = []
    free = [index for index in range(world.slots) if index not in live]
    for index, episode in zip(free, waiting, strict=False):
      try:
        live[index] = _begin(suite, world, index, episode)
        _show(world, {index: live[index]}, cameras)
      except briefs.UnplayableError as error:
        endings.append(Ending(episode, "error", 0, np.zeros(3), str(error)))
    if not live and not endings:
      return

    queries = {}
    for index, slot in live.items():
      episode, condition = slot.episode, slot.episode.condition
      text = (episode.brief or suite.tasks[episode.task]).instruction
      replan = slot.steps // replan_steps
      queries[index] = acting.Query(
        *(text if condition.language else None, None, None, condition.knockout),
        acting.moment(seed, suite.name, episode.task, episode.trial, replan),
        condition.guidance,
      )
    if live:
      chunks = _plan(actor, world, live, queries)[:, :replan_steps]
      _execute(world, live, chunks, cameras, max_steps)
    for index, slot in list(live.items()):
      if slot.error or slot.ended or slot.steps >= max_steps:
        endings.append(_end(world, index, live.pop(index)))
    yield Round(endings, sum(slot.steps for slot in live.values()) / max_steps)


def _begin(
  suite: env.Suite, world: env.Env, index: int, episode: Episode
) -> _Slot:
  task, mask = episode.task, episode.condition.mask
  if episode.brief is None:
    world.reset(index, task, episode.trial)
  else:
    cast(env.ProbedEnv, world).reset(index, task, episode.trial, episode.brief)
  hidden = env.targets(suite, task, episode.brief) if mask else ()
  return _Slot(episode, masking.cover(mask, world.instances, hidden))


def _end(world: env.Env, index: int, slot: _Slot) -> Ending:
  judge = getattr(world, "verdict", None)
  verdict = judge(index) if judge else None
  success = verdict.success if verdict else slot.ended
  outcome = "error" if slot.error else "success" if success else "failure"
  hand = world.observe([index], ()).state[0, :3]
  return Ending(slot.episode, outcome, slot.steps, hand, slot.error, verdict)


def _plan(
  actor: acting.Actor,
  world: env.Env,
  live: dict[int, _Slot],
  queries: dict[int, acting.Query],
) -> Any:
  """Returns a chunk for every slot, without leaving the device if it can."""
  cameras = actor.description.cameras
  direct = (
    isinstance(world, env.DeviceEnv)
    and world.image_size == actor.description.direct_image_size
  )
  if direct:
    images, masks = _look(cast(env.DeviceEnv, world), live, cameras)
  else:
    images, masks, states = _observe(world, live, cameras)
  for index, slot in live.items():
    query, episode = queries[index], slot.episode
    if not direct:
      query = query._replace(images=images[index], state=states[index])
    if episode.listener:
      listener = functools.partial(episode.listener, slot.steps, masks[index])
      query = query._replace(listener=listener)
    queries[index] = query
    if direct and episode.observers:
      query = query._replace(
        images=np.asarray(images[index]),
        state=world.observe([index], ()).state[0],
      )
    for observer in episode.observers:
      observer(slot.steps, query)
  if direct:
    return actor.act_directly(images, queries)
  planned = actor.act(list(queries.values()))
  chunks = np.zeros((world.slots, *planned[0].shape))
  chunks[list(queries)] = planned
  return chunks


def _look(
  world: env.DeviceEnv, live: dict[int, _Slot], cameras: tuple[str, ...]
) -> tuple[Any, Any]:
  """Returns masked pictures on the device, and masks if a listener wants."""
  if not any(slot.needs_masks for slot in live.values()):
    return world.look(list(live), cameras), None
  images, masks = world.look_with_masks(list(live), cameras)
  if any(slot.episode.condition.mask for slot in live.values()):
    nothing = masking.cover(None, world.instances)
    covers = [
      live[i].cover if i in live else nothing for i in range(len(masks))
    ]
    stacked = masking.Cover(*map(np.stack, zip(*covers, strict=True)))
    images = masking.apply_to_all(images, masks, stacked)
  heard = any(slot.episode.listener for slot in live.values())
  return images, np.asarray(masks) if heard else None


def _observe(
  world: env.Env, slots: dict[int, _Slot], cameras: tuple[str, ...]
) -> tuple[Any, Any, Any]:
  """Returns masked pictures, masks and states on the host, by slot."""
  images, masks, states = {}, {}, {}
  for with_masks in (False, True):
    chosen = [i for i, slot in slots.items() if slot.needs_masks == with_masks]
    if not chosen:
      continue
    seen = world.observe(chosen, cameras, masks=with_masks)
    for row, index in enumerate(chosen):
      images[index], states[index] = seen.images[row], seen.state[row]
      if seen.masks is not None:
        masks[index] = seen.masks[row]
      if slots[index].episode.condition.mask:
        hidden = masking.apply(images[index], masks[index], slots[index].cover)
        images[index] = np.asarray(hidden)
  return images, masks, states


def _execute(
  world: env.Env,
  live: dict[int, _Slot],
  actions: Any,
  cameras: tuple[str, ...],
  max_steps: int,
) -> None:
  finite = actions.__array_namespace__().isfinite(actions).all(axis=(1, 2))
  counts = np.zeros(world.slots, np.int32)
  for index, slot in live.items():
    counts[index] = min(actions.shape[1], max_steps - slot.steps)
  watched = any(slot.episode.viewer for slot in live.values())
  stride = 1 if watched else actions.shape[1]
  for first in range(0, counts.max(), stride):
    progress = world.step(
      actions[:, first : first + stride],
      finite * np.clip(counts - first, 0, stride),
    )
    moved = {i: slot for i, slot in live.items() if progress.steps[i]}
    for index, slot in moved.items():
      slot.steps += int(progress.steps[index])
      slot.ended = bool(progress.success[index])
      slot.error = "simulator diverged" if progress.diverged[index] else ""
    counts[progress.success | progress.diverged] = 0
    _show(world, moved, cameras)
  for index in np.flatnonzero(~np.asarray(finite)).tolist():
    live[index].error = "non-finite action"


def _show(
  world: env.Env, slots: dict[int, _Slot], cameras: tuple[str, ...]
) -> None:
  for index, slot in slots.items():
    if not slot.episode.viewer:
      continue
    if isinstance(world, env.DeviceEnv) and not slot.episode.condition.mask:
      slot.episode.viewer(world.film([index], cameras)[0])
    else:
      slot.episode.viewer(_observe(world, {index: slot}, cameras)[0][index])
