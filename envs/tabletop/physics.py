"""One control step of a batch, written once for both engines."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from vlatrace_jax import env
from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import goals
from vlatrace_jax.envs.tabletop import scene

# No valid episode comes near this speed, in metres or radians a second.
_TOO_FAST = 1e3


class Motion(NamedTuple):
  """What an engine carries from step to step, `[slots, ...]` each."""

  qpos: Any
  qvel: Any
  qacc_warmstart: Any


class State(NamedTuple):
  """A batch of episodes.

  Attributes:
    motion: Their joints.
    places: As in `scene.Configuration`.
    colors: As in `scene.Configuration`.
    goal: As `goals` takes it.
  """

  motion: Motion
  places: Any
  colors: Any
  goal: Any

  @property
  def configuration(self) -> scene.Configuration:
    """What the cameras can see."""
    return scene.Configuration(self.motion.qpos, self.places, self.colors)


# Takes the motion, the servos' targets and which slots matter. A slot whose
# simulation broke down comes back as NaN.
Simulate = Callable[[Motion, Any, Any], Motion]


def at_rest(
  configurations: Sequence[scene.Configuration], goal: np.ndarray
) -> State:
  """Stacks starts into a batch, in NumPy."""
  qpos, places, colors = map(np.stack, zip(*configurations, strict=True))
  still = np.zeros((2, len(qpos), scene.model().nv), qpos.dtype)
  return State(Motion(qpos, *still), places, colors, goal)


def advance(
  simulate: Simulate,
  state: State,
  progress: env.Progress,
  actions: Any,
  counts: Any,
) -> tuple[State, env.Progress]:
  """Executes one action in each slot that has steps left and has not ended.

  Args:
    simulate: The engine.
    state: The batch.
    progress: What became of each slot so far.
    actions: `[slots, 7]`.
    counts: How many steps each slot may take in all, `[slots]`.

  Returns:
    The new batch and progress. A slot that diverges keeps its last valid state.
  """
  xp = state.motion.qpos.__array_namespace__()
  active = (progress.steps < counts) & ~progress.success & ~progress.diverged
  # An idle slot's action may be anything.
  actions = xp.where(active[:, None], actions, 0)
  moved = simulate(
    state.motion, arm.controls(state.motion.qpos, actions), active
  )
  valid = xp.all(xp.isfinite(moved.qpos), axis=1)
  valid &= xp.all(xp.abs(moved.qvel) < _TOO_FAST, axis=1)
  keep = active & valid
  state = state._replace(
    motion=jax.tree.map(
      lambda new, old: xp.where(keep[:, None], new, old), moved, state.motion
    )
  )
  reached = goals.reached(state.configuration, state.motion.qvel, state.goal)
  return state, env.Progress(
    steps=progress.steps + active,
    success=progress.success | keep & reached,
    diverged=progress.diverged | active & ~valid,
  )


def no_progress(slots: int) -> env.Progress:
  """Returns what `advance` starts from."""
  return env.Progress(np.zeros(slots, np.int32), *np.zeros((2, slots), bool))
