"""A tiny random π0.5, and a world that needs no files: a point that drifts."""

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import models
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.models import decoder
from vlatrace_jax.models import vit
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import synthetic

CONFIG = network.Config(
  vit.Config(depth=2, width=16, heads=2, mlp_width=24, patch=4, grid=2),
  decoder.Config(
    depth=3, width=16, heads=4, key_heads=2, head_width=8, mlp_width=20
  ),
  expert_width=12,
  expert_mlp_width=28,
  vocabulary=640,
  action_width=9,
)


def write_checkpoint(step, seed=0):
  synthetic.write(step, CONFIG, catalog.all_instructions(), seed)
  return step


def load_policy(checkpoint, **options):
  return models.load(checkpoint, **{"openpi_config": "pi05_libero", **options})


class Suite:
  """Tasks 0 and 1 share a scene; task 1's prompt is of a longer length."""

  tasks = (
    env.Task("a", "open the drawer"),
    env.Task("b", "put the bowl on the plate and then " * 5),
    env.Task("c", "turn on the stove"),
  )
  max_steps = 17

  def __init__(self, name="toy", env_seed=7, *, diverging=(), after_step=None):
    self.name, self.env_seed = name, env_seed
    self.diverging, self.after_step = diverging, after_step
    self.resets = []
    self.revision = "first"

  def choose_physics(self, physics):
    return "mujoco" if physics == "auto" else physics

  def check_ready(self, tasks, cameras):
    pass

  def trials(self, task):
    return 10

  def fingerprint(self, task, trial):
    return f"{self.revision}-{task}-{trial}"

  def caveats(self, task):
    return []

  def group_by_scene(self, tasks):
    groups = [[t for t in tasks if t < 2], [t for t in tasks if t == 2]]
    return [group for group in groups if group]

  def open(self, tasks, *, physics, slots=None):
    return World(self, slots or 4)


class World:
  """An episode succeeds once its point is far enough from where it began."""

  instances = ("background",)
  steps_per_second = 20

  def __init__(self, suite, slots):
    self.slots, self._suite = slots, suite
    self._start, self._hand = np.zeros((2, slots, 3))
    self._episodes = {}

  def reset(self, slot, task, trial):
    rng = np.random.RandomState([self._suite.env_seed, task, trial])
    self._start[slot] = self._hand[slot] = rng.uniform(-1, 1, 3)
    self._episodes[slot] = (task, trial)
    self._suite.resets.append((task, trial))

  def step(self, actions, counts):
    steps = np.zeros(self.slots, int)
    success, diverged = np.zeros((2, self.slots), bool)
    for slot, count in enumerate(counts):
      while steps[slot] < count and not (success[slot] or diverged[slot]):
        self._hand[slot] += 0.1 * actions[slot, steps[slot], :3]
        steps[slot] += 1
        diverged[slot] = self._episodes[slot] in self._suite.diverging
        far = np.linalg.norm(self._hand[slot] - self._start[slot]) > 0.5
        success[slot] = far and not diverged[slot]
    if self._suite.after_step:
      self._suite.after_step()
    return env.Progress(steps, success, diverged)

  def observe(self, slots, cameras, *, masks=False):
    hand = self._hand[list(slots)]
    pattern = np.arange(len(cameras) * 16 * 16).reshape(-1, 16, 16, 1) / 40
    images = 127 + 127 * np.sin(pattern + 5 * hand[:, None, None, None])
    return env.Observation(
      images.astype(np.uint8), np.pad(hand, [(0, 0), (0, 5)])
    )

  def describe(self):
    return {"renderer": "sines"}

  def close(self):
    pass
