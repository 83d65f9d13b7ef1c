"""Records the expert, who errs now and then so as to show the way back."""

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
_MOST_ERROR_RATE = (
  0.2  # The chance, at each step, that a spell of error begins.
)
_LONGEST_SPELL = 5
# Metres: a near miss, a miss, and a trip to somewhere else.
_AIM_ERRORS, _AIM_ERROR_SHARES = (0.01, 0.025, 0.09), (0.55, 0.25, 0.2)
_FUMBLE_RATE = 0.04  # The chance that a step in a spell flips the gripper.


class Examples(NamedTuple):
  """Moments of successful episodes, along a leading axis.

  Attributes:
    frames: What there was to see.
    texts: The instruction.
    goals: What it means, as `goals` takes it.
    actions: What the expert does from there on, `[examples, horizon, 7]`.
  """

  frames: scene.Frame
  texts: np.ndarray
  goals: np.ndarray
  actions: np.ndarray


def record(
  draw_task: Callable[[random.Random], catalog.Task],
  episodes: int,
  horizon: int,
  seed: str,
) -> Examples:
  """Plays episodes on MuJoCo's own engine, whose results suit any machine.

  Args:
    draw_task: Chooses each episode's task.
    episodes: How many to play. The few that fail are dropped.
    horizon: Actions in an example.
    seed: Decides everything. No suite's trial has the same starts.

  Returns:
    Every moment after which the expert did not err for a horizon.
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
    chance = np.random.default_rng(rng.getrandbits(64))
    batches.append(_play(state, texts, horizon, chance))
  return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def _play(
  state: physics.State,
  texts: np.ndarray,
  horizon: int,
  chance: np.random.Generator,
) -> Examples:
  count = len(texts)
  simulate, progress = (
    mujoco_engine.Simulator(count),
    physics.no_progress(count),
  )
  error_rate = chance.uniform(0, _MOST_ERROR_RATE, count)
  spell, aim_error = np.zeros(count, int), np.zeros((count, 3))
  history = []
  # An episode that has ended stands still, and its label is to back away.
  for _ in range(_MOST_STEPS + horizon):
    begins = (spell == 0) & (chance.random(count) < error_rate)
    spell[begins] = chance.integers(1, _LONGEST_SPELL + 1, begins.sum())
    sizes = chance.choice(_AIM_ERRORS, (begins.sum(), 1), p=_AIM_ERROR_SHARES)
    aim_error[begins] = sizes * chance.normal(size=(begins.sum(), 3))
    aim_error[begins, 2] /= 3
    erring = (spell > 0) & ~progress.success
    spell = np.maximum(spell - 1, 0)

    right = expert.act(state.frame, state.goal)
    wrong = expert.act(state.frame, state.goal, aim_error)
    wrong[chance.random(count) < _FUMBLE_RATE, -1] *= -1
    history.append((state.motion.qpos.astype(np.float32), right, erring))
    done = np.where(erring[:, None], wrong, right)
    state, progress = physics.advance(
      simulate, state, progress, done, _MOST_STEPS
    )

  qpos, actions, erred = map(np.stack, zip(*history, strict=True))
  usable = (np.arange(_MOST_STEPS)[:, None] < progress.steps) & progress.success
  for later in range(horizon - 1):
    usable &= ~erred[later : later + _MOST_STEPS]
  steps, rows = np.nonzero(usable)
  return Examples(
    scene.Frame(qpos[steps, rows], state.places[rows], state.colors[rows]),
    texts[rows],
    state.goal[rows],
    actions[steps[:, None] + np.arange(horizon), rows[:, None]],
  )
