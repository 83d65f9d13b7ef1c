"""A user's least policy and world, with faults that can be switched on."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np

from vlatrace_jax import attention
from vlatrace_jax import env
from vlatrace_jax import knockout
from vlatrace_jax import policy
from vlatrace_jax.tokens import Role

PREFIX = (Role.MAIN_IMAGE, Role.TEMPLATE, Role.INSTRUCTION)
EDGES = frozenset(itertools.product((*PREFIX, Role.ACTION), PREFIX))
DEPTH, HEADS, WIDTH = 3, 2, 12


class Policy:
  """A prefix, and two action tokens that read it. No prompt has a TEMPLATE."""

  description = policy.Description(
    "least", ("main",), knockout.Stack(DEPTH, HEADS, EDGES), (2, WIDTH), 2
  )

  def __init__(self, alter=lambda blocked: blocked, **described):
    self.alter = alter
    self.description = dataclasses.replace(self.description, **described)
    rng = np.random.default_rng(0)
    self.weights = {
      "words": rng.standard_normal((8, WIDTH), np.float32),
      "layers": rng.standard_normal((DEPTH, 4, WIDTH, WIDTH), np.float32) / 4,
    }

  def prepare(self, instruction, images, state):
    ids = np.array([len(word) % 8 for word in instruction.split()], np.int32)
    return policy.Inputs(images, ids, np.full(len(ids), Role.INSTRUCTION))

  def roles(self, inputs):
    pictures, actions = np.full(4, Role.MAIN_IMAGE), np.full(2, Role.ACTION)
    return jnp.concat([pictures, inputs.text_roles, actions])

  def encode(self, weights, inputs, knockout):
    patches = inputs.images.reshape(4, WIDTH) / 128 - 1
    x = jnp.concat([patches, weights["words"][inputs.token_ids]])
    return (x, self.roles(inputs)), {}

  def decode(self, weights, context, noise, knockout):
    return self.run(weights, context, noise, knockout)[0], {}

  def run(self, weights, context, noise, knockout):
    x, roles = jnp.concat([context[0], noise]), context[1]
    base = jnp.broadcast_to(roles != Role.ACTION, (len(x), len(x)))
    blocked, seen = self.alter(knockout.blocked), []
    for layer, matrices in enumerate(weights["layers"]):
      parts = (jnp.tanh(x) @ matrices[:3]).reshape(3, len(x), HEADS, -1)
      allowed = attention.mask(base, roles, blocked[layer])
      mixed, shares = attention.attend(*parts, allowed)
      x += mixed.reshape(x.shape) @ matrices[3]
      seen.append(shares[:, -2:].mean(axis=0))
    return x[-2:, :3], {"attention": jnp.stack(seen)}


class Tapped(Policy):
  def encode(self, weights, inputs, knockout, taps=None):
    return super().encode(weights, inputs, knockout)

  def decode(self, weights, context, noise, knockout, taps=None):
    return self.run(weights, context, noise, knockout)


class Encoder(Policy):
  def prepare_probe(self, text, image):
    step = len(image) // 4
    return self.prepare(text, image[::step, ::step][None, :4, :4], None)

  def encode(self, weights, inputs, knockout, taps):
    (x, roles), _ = super().encode(weights, inputs, knockout)
    sets = jnp.array(
      [jnp.isin(roles[:-2], np.array([*it])) for it in taps.pooled]
    )
    means = sets @ x / sets.sum(axis=1, keepdims=True)
    return None, {"pooled": jnp.stack([means] * (DEPTH + 1))}


class World:
  """An episode succeeds once the hand's height passes 1."""

  def __init__(self, slots):
    self.slots, self.hand = slots, np.zeros((slots, 3))

  def reset(self, slot, task, trial):
    self.hand[slot] = np.random.default_rng([task, trial]).uniform(-1, 1, 3)

  def step(self, actions, counts):
    steps, done = np.zeros(self.slots, int), np.zeros(self.slots, bool)
    for step in range(actions.shape[1]):
      live = (step < counts) & ~done
      self.hand[live] += actions[live, step] / 4
      steps += live
      done |= live & (self.hand[:, 2] > 1)
    return env.Progress(steps, done, np.zeros(self.slots, bool))

  def observe(self, slots, cameras, *, masks=False):
    hand = self.hand[list(slots)]
    waves = np.sin(np.arange(16).reshape(4, 4, 1) + hand[:, None, None, None])
    images = np.repeat(127 + 127 * waves, len(cameras), 1).astype(np.uint8)
    return env.Observation(images, hand)


class Suite:
  tasks = (env.Task("up", "go up now"), env.Task("rise", "rise a little"))
  max_steps = 4

  def __init__(self, world=World):
    self.world = world

  def open(self, tasks, *, physics, slots):
    return self.world(slots)
