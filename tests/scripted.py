"""Stands a script that knows the true state in for a sweep's policy."""

import numpy as np

from vlatrace_jax.envs.tabletop import expert
from vlatrace_jax.envs.tabletop import goals
from vlatrace_jax.runtime.rollout import pipeline


def on_the_tabletop(monkeypatch, aim):
  """`aim` maps an episode to the predicates that the expert pursues."""

  def plan(actor, group, seen):
    world = group[0].owner.environment
    chosen = np.zeros((world.slots, 2, 2), int)
    for slot in group:
      chosen[slot.index] = goals.encode(aim(slot.episode))
    chunks = expert.act(world.state.configuration, chosen)[:, None]
    if not group[0].owner.on_device:
      chunks = chunks[[slot.index for slot in group]]
    return lambda: chunks

  monkeypatch.setattr(pipeline, "_start_policy", plan)


def in_libero(monkeypatch, thing, container):
  """Grasps a thing from above, and drops it into a container."""
  scripts = {}

  def script(world, index):
    def hand():
      return world.observe([index], ()).state[0, :3]

    def place(name):
      first = world.model.joint(f"{name}_joint0").qposadr[0]
      return world.qpos[index, first : first + 3].copy()

    start, end = place(thing), place(container)
    legs = [
      ([*start[:2], 0.25], -1, 35),
      (start + np.array([0, 0, 0.015]), -1, 35),
      (start + np.array([0, 0, 0.015]), 1, 12),
      ([*start[:2], 0.33], 1, 30),
      ([*end[:2], 0.3], 1, 50),
      ([*end[:2], 0.14], 1, 25),
      ([*end[:2], 0.14], -1, 999),
    ]
    for point, grip, steps in legs:
      for _ in range(steps):
        yield [*np.clip((point - hand()) / 0.06, -0.8, 0.8), 0, 0, 0, grip]

  def plan(actor, group, seen):
    for slot in group:
      if not slot.steps:
        scripts[slot] = script(slot.owner.environment, slot.index)
    chunks = [np.array([next(scripts[slot])]) for slot in group]
    return lambda: chunks

  monkeypatch.setattr(pipeline, "_start_policy", plan)
