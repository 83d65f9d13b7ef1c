"""X-VLA with lerobot's `action_mode=auto`: a dataset's own values."""

import dataclasses
from typing import Any

import numpy as np

from vlatrace_jax import policy as policy_lib
from vlatrace_jax.models import base
from vlatrace_jax.models.checkpoints import lerobot_processors
from vlatrace_jax.models.xvla import network
from vlatrace_jax.models.xvla import policy


class Policy(policy.Policy):
  """Takes images and the state as they were recorded, for any robot.

  Attributes:
    processors: What lies between the robot and the network.
    centers_images: Whether images are scaled by ImageNet's statistics.
  """

  def __init__(
    self,
    config: network.Config,
    weights: base.Weights,
    *,
    processors: lerobot_processors.Processors,
    centers_images: bool,
    **others: Any,
  ):
    embodiment = processors.embodiment
    super().__init__(config, weights, embodiment=embodiment, **others)
    self.processors, self.centers_images = processors, centers_images
    described = self.description
    assert described.patches is not None
    self.description = dataclasses.replace(
      described,
      settings={
        **described.settings,
        **processors.settings(),
        "action_mode": "auto",
        "imagenet_normalize": centers_images,
      },
      absolute_actions=False,
      patches=dataclasses.replace(described.patches, turned=()),
      **embodiment.described(),
    )

  def for_suite(self, suite: str) -> "Policy":
    """Returns itself, since no benchmark's conventions apply to it."""
    return self

  def prepare(
    self, instruction: str, images: Any, state: Any
  ) -> policy_lib.Inputs:
    """Resizes and tokenizes one observation, on the host."""
    images = policy_lib.check_images(images, self.description)
    width, padded = self._config.state_width, np.zeros(0)
    if width:
      padded = np.pad(self.processors.normalize_state(state), (0, width))
    inputs = self._inputs(instruction, images)
    return inputs._replace(state=padded[:width].astype(np.float32))

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Turns a normalized chunk into the robot's, `[horizon, values]`."""
    return self.processors.to_robot(actions, state)
