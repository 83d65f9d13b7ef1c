"""Records the expert, with mistakes, so that examples show how to recover."""

from collections.abc import Callable
import random
from typing import NamedTuple

import jax
import numpy as np

from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.envs.tabletop import expert
from vlatrace_jax.envs.tabletop import mujoco_engine
from vlatrace_jax.envs.tabletop import physics
from vlatrace_jax.envs.tabletop import scene
from vlatrace_jax.envs.tabletop import starts

_BATCH = 4096
_MOST_STEPS = 80
# The chance, at each step, that a burst of errors begins.
_MOST_ERROR_RATE = 0.2
_LONGEST_BURST = 5
# Metres: a near miss, a miss, and a trip to somewhere else.
_AIM_ERRORS, _AIM_ERROR_SHARES = (0.01, 0.025, 0.09), (0.55, 0.25, 0.2)
_FUMBLE_RATE = 0.04  # The chance that a step in a burst flips the gripper.


class Examples(NamedTuple):
  """Steps of successful episodes, along a leading axis.

  Attributes:
    frames: What there was to see.
    texts: The instruction.
    goals: What it means, as `goals` takes it.
    actions: What the expert does from there on, `[examples, horizon, 7]`.
  """

  frames: scene.Configuration
  texts: np.ndarray
  goals: np.ndarray
  actions: np.ndarray


def record(
  draw_task: Callable[[random.Random], catalog.Task],
  episodes: int,
  horizon: int,
  seed: str,
) -> Examples:
  """Runs episodes on MuJoCo's own engine, whose results suit any machine.

  Args:
    draw_task: Chooses each episode's task.
    episodes: How many to run. The few that fail are dropped.
    horizon: Actions in an example.
    seed: Decides everything. No suite's trial has the same starts.

  Returns:
    Every step after which the expert made no mistake for a horizon.
  """
  rng = random.Random(f"demonstration {seed}")
  batches = []
  for first in range(0, episodes, _BATCH):
    tasks = [draw_task(rng) for _ in range(min(_BATCH, episodes - first))]
    state = physics.at_rest(
      [starts.draw(task.layout, rng) for task in tasks],
      np.stack([task.goal for task in tasks]),
    )
    texts = np.array([task.instruction for task in tasks], object)
    error_rng = np.random.default_rng(rng.getrandbits(64))
    batches.append(_roll_out(state, texts, horizon, error_rng))
  return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def _roll_out(
  state: physics.State,
  texts: np.ndarray,
  horizon: int,
  rng: np.random.Generator,
) -> Examples:
  count = len(texts)
  simulate = mujoco_engine.Simulator(count)
  progress = physics.no_progress(count)
  error_rate = rng.uniform(0, _MOST_ERROR_RATE, count)
  burst, aim_error = np.zeros(count, int), np.zeros((count, 3))
  history = []
  # An episode that has ended stands still, and its label is to back away.
  for _ in range(_MOST_STEPS + horizon):
    begins = (burst == 0) & (rng.random(count) < error_rate)
    burst[begins] = rng.integers(1, _LONGEST_BURST + 1, begins.sum())
    sizes = rng.choice(_AIM_ERRORS, (begins.sum(), 1), p=_AIM_ERROR_SHARES)
    aim_error[begins] = sizes * rng.normal(size=(begins.sum(), 3))
    aim_error[begins, 2] /= 3
    erring = (burst > 0) & ~progress.success
    burst = np.maximum(burst - 1, 0)

    right = expert.act(state.configuration, state.goal)
    wrong = expert.act(state.configuration, state.goal, aim_error)
    wrong[rng.random(count) < _FUMBLE_RATE, -1] *= -1
    history.append((state.motion.qpos.astype(np.float32), right, erring))
    executed = np.where(erring[:, None], wrong, right)
    state, progress = physics.advance(
      simulate, state, progress, executed, _MOST_STEPS
    )

  qpos, actions, erred = map(np.stack, zip(*history, strict=True))
  usable = (np.arange(_MOST_STEPS)[:, None] < progress.steps) & progress.success
  for later in range(horizon - 1):
    usable &= ~erred[later : later + _MOST_STEPS]
  steps, rows = np.nonzero(usable)
  return Examples(
    scene.Configuration(
      qpos[steps, rows], state.places[rows], state.colors[rows]
    ),
    texts[rows],
    state.goal[rows],
    actions[steps[:, None] + np.arange(horizon), rows[:, None]],
  )
