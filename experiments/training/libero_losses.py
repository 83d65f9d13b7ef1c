"""LIBERO's auxiliary losses, which tell a model early on what to look for.

Linear heads read from its hidden states where things are in each image, and
where the hand must go. They ask nothing of its attention, and are dropped after
a stage.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from vlatrace_jax.envs.libero import demonstrations
from vlatrace_jax.experiments.training import datasets
from vlatrace_jax.models.tiny import family as family_lib

HEAD_SIZES = {"keypoints": 9, "geometry": 11}

_NEAR, _FAR = 0.025, 0.1  # Metres: the scales of a grasp and of the scene.


class Labels(NamedTuple):
  """What the simulator knew of each example.

  Attributes:
    keypoints: As in `demonstrations.Recording`.
    geometry: The hand, the way to go and the grip, scaled to about one.
  """

  keypoints: Any
  geometry: Any


def labels_of(recording: demonstrations.Recording) -> Labels:
  """Scales a recording's labels."""
  hand = recording.hand.copy()
  hand[:, 2] %= 0.88  # Heights are from the floor or from the table's top.
  geometry = np.column_stack(
    [
      (hand - hand.mean(axis=0)) / _FAR,
      recording.to_go / _FAR,
      2 * np.tanh(recording.to_go / _NEAR),
      recording.finger_gap / _NEAR - 2,
      2.0 * recording.is_holding - 1,
    ]
  )
  return Labels(
    keypoints=recording.keypoints.astype(np.float32),
    geometry=geometry.astype(np.float32),
  )


def loss(
  heads: family_lib.Weights,
  states: family_lib.States,
  *,
  labels: Labels,
  has_instruction: bool,
) -> jax.Array:
  """Scores one example. The way to go counts only if a task has been set."""
  depth = len(states.readout) - 1
  predicted = datasets.read_head(heads, "keypoints", states.patches[depth // 2])
  total = _keypoint_loss(predicted.reshape(-1, 3, 3), labels.keypoints)
  if not has_instruction:
    return total
  geometry = datasets.read_head(heads, "geometry", states.readout[depth - 1])
  errors = optax.huber_loss(geometry - labels.geometry, delta=0.2)
  return total + 3 * errors.mean()


def _keypoint_loss(predicted: jax.Array, keypoints: jax.Array) -> jax.Array:
  """Each patch says whether each keypoint is near, and if so where exactly.

  Args:
    predicted: A logit and an offset in patches, `[patches, keypoints, 3]`.
    keypoints: `[cameras, keypoints, 2]`.

  Returns:
    The loss.
  """
  grid = math.isqrt(len(predicted) // len(keypoints))
  centres = np.stack(np.divmod(np.arange(grid**2), grid), axis=-1) + 0.5
  offsets = keypoints[:, None] * grid - centres[:, None]
  offsets = offsets.reshape(len(predicted), -1, 2)
  nearness = jnp.exp(-jnp.sum(offsets**2, axis=-1))
  # Most patches are far from a keypoint, so the odds start low.
  logits = 2 * predicted[..., 0] - 3
  found = optax.sigmoid_binary_cross_entropy(logits, nearness)
  placed = optax.huber_loss(predicted[..., 1:] - offsets, delta=0.2).sum(-1)
  return jnp.mean(4 * found + 20 * nearness * placed)
