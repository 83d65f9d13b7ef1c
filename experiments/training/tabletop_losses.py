"""The tabletop's auxiliary losses, which tell a model what to look for.

Linear heads read from its hidden states what lies in each patch, and where the
hand must go. They ask nothing of its attention, and are dropped after a stage.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import goals
from vlatrace_jax.envs.tabletop import scene
from vlatrace_jax.experiments.training import datasets
from vlatrace_jax.models.tiny import family as family_lib

_KIND_OF_INSTANCE = np.array([0, 1, 2, 3, 3, 4, 5, 6, 7])  # Cubes look alike.
_FIRST_ITEM = scene.INSTANCES.index(scene.ITEMS[0])
_OBJECTS = slice(_FIRST_ITEM, _FIRST_ITEM + len(scene.OBJECTS))
HEAD_SIZES = {
  "seen": 2 + _KIND_OF_INSTANCE.max() + len(scene.COLORS),
  "wanted": 2,
  "places": 11,
}
_UNIT = 0.06  # Metres.
_PIXELS_TO_BE_PRESENT = 4


def loss(
  heads: family_lib.Weights,
  states: family_lib.States,
  *,
  frame: scene.Configuration,
  masks: jax.Array,
  goal: jax.Array | None,
) -> jax.Array:
  """Scores one example. Without a goal, only what is seen counts."""
  read = functools.partial(datasets.read_head, heads)
  present, centres = _by_patch(masks, states.patches.shape[1])
  kinds = present @ np.eye(_KIND_OF_INSTANCE.max() + 1)[_KIND_OF_INSTANCE]
  colors = present[:, _OBJECTS] @ jax.nn.one_hot(
    frame.colors, len(scene.COLORS)
  )
  seen = read("seen", states.patches[1])
  total = _presence_loss(
    seen[:, 2:], jnp.concat([kinds[:, 1:], colors], axis=1)
  )
  total += 4 * jnp.mean((seen[:, :2] - centres) ** 2)
  if goal is None:
    return total

  subgoals = goals.survey(frame, goal)
  current = subgoals.placed[0].astype(int)
  position, destination, held, _ = (field[current] for field in subgoals)
  hand = arm.pose(frame.qpos)[:3]
  to_go = jnp.where(held, destination - position, position - hand)
  places = jnp.concat(
    [
      jnp.concat([position[:2], destination[:2], hand]) / _UNIT,
      2 * jnp.tanh(to_go / _UNIT),
      2 * held[None] - 1,
    ]
  )
  depth = len(states.readout) - 1
  late = read("places", states.readout[depth // 2 + 1 : depth])
  total += 3 * optax.huber_loss(late - places, delta=0.2).mean()
  if states.patches_read_text:
    wanted = present[:, _FIRST_ITEM + goal[current]]
    total += 2 * _presence_loss(
      read("wanted", states.patches[depth // 2]), wanted
    )
  return total


def _by_patch(masks: jax.Array, patches: int) -> tuple[jax.Array, jax.Array]:
  """Returns the instances in each patch, and where in it the solid ones are."""
  cameras, size, _ = masks.shape
  grid = math.isqrt(patches // cameras)
  side = size // grid
  tiles = masks.reshape(cameras, grid, side, grid, side).swapaxes(2, 3)
  pixels = jax.nn.one_hot(tiles.reshape(-1, side**2), len(scene.INSTANCES))
  offsets = np.stack(np.divmod(np.arange(side**2), side), -1) / side - 0.44
  gripper = scene.INSTANCES.index("gripper")
  solid = pixels[..., gripper] + pixels[..., _OBJECTS].sum(axis=-1)
  return (
    jnp.minimum(pixels.sum(axis=1) / _PIXELS_TO_BE_PRESENT, 1),
    solid @ offsets / (solid.sum(axis=1, keepdims=True) + 1),
  )


def _presence_loss(logits: jax.Array, truth: jax.Array) -> jax.Array:
  # Most patches are empty, so the odds start low.
  truth = jnp.minimum(truth, 1)
  return 4 * optax.sigmoid_binary_cross_entropy(2 * logits - 3, truth).mean()
