"""Plays episodes in a batch of slots, refilling each as its episode ends."""

from collections.abc import Callable, Iterable, Iterator
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import acting
from vlatrace_jax import conditions
from vlatrace_jax import env

Viewer = Callable[[np.ndarray], None]


@dataclasses.dataclass(frozen=True)
class Episode:
  """An episode to play.

  Attributes:
    condition: What is done to the policy.
    task: The task's number in its suite.
    trial: Which of its starts.
    viewer: If given, receives the policy's cameras at the start and after
      every step, `[cameras, height, width, 3]`.
  """

  condition: conditions.Condition
  task: int
  trial: int
  viewer: Viewer | None = None


class Ending(NamedTuple):
  """How an episode ended.

  Attributes:
    episode: Which one.
    outcome: `success`, `failure` or `error`.
    steps: How many actions were executed.
    hand: The hand's last sound position, `[3]`.
    error: What went wrong, if anything did.
  """

  episode: Episode
  outcome: str
  steps: int
  hand: np.ndarray
  error: str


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
  steps: int = 0
  success: bool = False
  error: str = ""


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
    free = [index for index in range(world.slots) if index not in live]
    for index, episode in zip(free, waiting, strict=False):
      world.reset(index, episode.task, episode.trial)
      live[index] = _Slot(episode)
      _show(world, {index: live[index]}, cameras)
    if not live:
      return

    queries = {}
    for index, slot in live.items():
      task, trial = slot.episode.task, slot.episode.trial
      replan = slot.steps // replan_steps
      queries[index] = acting.Query(
        suite.tasks[task].instruction,
        None,
        None,
        slot.episode.condition.knockout,
        acting.moment(seed, suite.name, task, trial, replan),
      )
    chunks = _plan(actor, world, queries)[:, :replan_steps]
    _execute(world, live, chunks, cameras, max_steps)

    endings = []
    for index, slot in list(live.items()):
      if slot.error or slot.success or slot.steps >= max_steps:
        del live[index]
        outcome = (
          "error" if slot.error else "success" if slot.success else "failure"
        )
        hand = world.observe([index], ()).state[0, :3]
        endings.append(
          Ending(slot.episode, outcome, slot.steps, hand, slot.error)
        )
    yield Round(endings, sum(slot.steps for slot in live.values()) / max_steps)


def _plan(
  actor: acting.Actor, world: env.Env, queries: dict[int, acting.Query]
) -> Any:
  """Returns a chunk for every slot, without leaving the device if it can."""
  slots, described = list(queries), actor.description
  if (
    isinstance(world, env.DeviceEnv)
    and world.image_size == described.direct_image_size
  ):
    return actor.act_directly(world.look(slots, described.cameras), queries)
  seen = world.observe(slots, described.cameras)
  planned = actor.act(
    [
      query._replace(images=seen.images[row], state=seen.state[row])
      for row, query in enumerate(queries.values())
    ]
  )
  chunks = np.zeros((world.slots, *planned[0].shape))
  chunks[slots] = planned
  return chunks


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
      slot.success = bool(progress.success[index])
      slot.error = "simulator diverged" if progress.diverged[index] else ""
    counts[progress.success | progress.diverged] = 0
    _show(world, moved, cameras)
  for index in np.flatnonzero(~np.asarray(finite)).tolist():
    live[index].error = "non-finite action"


def _show(
  world: env.Env, slots: dict[int, _Slot], cameras: tuple[str, ...]
) -> None:
  viewers = {i: s.episode.viewer for i, s in slots.items() if s.episode.viewer}
  if viewers:
    if isinstance(world, env.DeviceEnv):
      images = world.film(list(viewers), cameras)
    else:
      images = world.observe(list(viewers), cameras).images
    for viewer, pictures in zip(viewers.values(), images, strict=True):
      viewer(pictures)
