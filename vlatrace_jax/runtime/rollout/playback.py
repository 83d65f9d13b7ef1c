"""Plays stored actions back, with no policy."""

from collections.abc import Iterator, Sequence
import contextlib
import types
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import env
from vlatrace_jax.runtime.rollout import episodes
from vlatrace_jax.runtime.rollout import slots as slots_lib

_OBSERVED_CALLS = 6


class Setup(NamedTuple):
  """What the episodes were first run with.

  Attributes:
    cameras: The policy's.
    replan_steps: How many actions of each chunk were executed.
    seed: The sweep's.
    max_steps: After how many actions an episode fails.
  """

  cameras: tuple[str, ...]
  replan_steps: int
  seed: int
  max_steps: int


def run(
  suite: env.Suite,
  environment: env.Env,
  recorded: Sequence[tuple[episodes.Episode, np.ndarray]],
  setup: Setup,
) -> Iterator[episodes.EpisodeResult]:
  """Yields how each episode ends under its actions, `[steps, values]`.

  An episode's viewer sees every step. Its observers see a few of the calls,
  since drawing is most of the cost.

  Args:
    suite: The episodes' suite.
    environment: One that can run them all. It is left open.
    recorded: Each episode with its actions.
    setup: How they were run.
  """
  actions_of = {id(episode): actions for episode, actions in recorded}
  scene = episodes.SceneEpisodes(
    suite=suite,
    open=lambda: contextlib.nullcontext(environment),
    episodes=lambda _: [episode for episode, _ in recorded],
    max_steps=setup.max_steps,
  )
  slots = slots_lib.Slots(_absent_actor(setup), scene, environment, setup.seed)
  width = recorded[0][1].shape[1]
  while slots.live or not slots.exhausted:
    while slots.has_room(0) and not slots.exhausted:
      if isinstance(unplayable := slots.begin(0), episodes.EpisodeResult):
        yield unplayable
    live = list(slots.live.values())
    chunks = np.zeros((environment.slots, setup.replan_steps, width))
    observed = []
    for slot in live:
      actions = actions_of[id(slot.episode)]
      chunk = actions[slot.steps :][: setup.replan_steps]
      chunks[slot.index, : len(chunk)] = chunk
      if slot.episode.observers and slot.steps in _observed(actions, setup):
        observed.append(slot)
    if observed:
      rendered = slots.render(observed)()
      for slot in observed:
        slots.query(slot, rendered)
    slots.execute(live, chunks)
    for slot in live:
      result = slots.end(slot)
      if result is None and slot.steps >= len(actions_of[id(slot.episode)]):
        slot.error = "still going when its actions ran out"
        result = slots.end(slot)
      if result is not None:
        yield result


def _observed(actions: np.ndarray, setup: Setup) -> np.ndarray:
  """Returns the steps of a few calls, from the first to the last."""
  last_call = (len(actions) - 1) // setup.replan_steps
  return np.linspace(0, last_call, _OBSERVED_CALLS).round() * setup.replan_steps


def _absent_actor(setup: Setup) -> Any:
  """Returns the little that `Slots` reads of an actor that is never called."""
  return types.SimpleNamespace(
    description=setup,
    devices=("none",),
    capabilities=types.SimpleNamespace(reads_last_action=False),
    takes_device_images=lambda *_: False,
  )
