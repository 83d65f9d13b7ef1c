"""X-VLA as a policy: its network between lerobot's steps for LIBERO."""

from collections.abc import Collection
import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np
from PIL import Image
from scipy.spatial import transform

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import patches
from vlatrace_jax import policy
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import base
from vlatrace_jax.models import benchmarks
from vlatrace_jax.models import vit
from vlatrace_jax.models.xvla import florence
from vlatrace_jax.models.xvla import network
from vlatrace_jax.models.xvla import prompt
from vlatrace_jax.models.xvla import scaling as scaling_lib

Role = tokens.Role

_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
# It is given the grip site's orientation, and the state holds the hand's.
HAND_TO_SITE = np.array([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]])
_GRIPPERS = [9, 19]
_UNSCALED = scaling_lib.Scalings()
_TEXT = frozenset({Role.BOS, Role.INSTRUCTION, Role.NEWLINE, Role.PADDING})


class Encoder(base.Policy):
  """Florence-2 alone, which has `encode` only."""

  def __init__(
    self,
    config: florence.Config,
    weights: base.Weights,
    *,
    tokenizer: prompt.Tokenizer,
    image_size: int,
    dtype: str,
    stretches: bool = False,
    **described: Any,
  ):
    super().__init__(weights)
    self._florence, self._tokenizer, self._size = config, tokenizer, image_size
    self._stretches = stretches  # As its authors do, where lerobot pads.
    self.description = policy.Description(
      family="xvla",
      cameras=("main",),
      stack=_stack(config.encoder, {Role.MAIN_IMAGE}),
      noise_shape=(0,),
      replan_steps=1,
      settings={"dtype": dtype, "tokenizer": tokenizer.digest},
      acts=False,
      sites=sites.PREFIX,
      **described,
    )

  def prepare(
    self, instruction: str, images: np.ndarray, state: np.ndarray
  ) -> policy.Inputs:
    """Resizes and tokenizes one slot of an `env.Observation`, on the host."""
    main, *others = policy.check_images(images, self.description)
    # It was trained on wrist pictures that had not been given the half turn.
    turned = np.stack([main, *(image[::-1, ::-1] for image in others)])
    return self._inputs(instruction, turned)

  def prepare_probe(self, text: str, image: np.ndarray) -> policy.Inputs:
    """Prepares one picture and a text, for Florence-2 alone."""
    return self._inputs(text, image[None])

  def encoder_roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of each of the encoder's tokens."""
    count = self._florence.view_tokens(self._size)
    return np.asarray(florence.encoder_roles(count, inputs.text_roles))

  def _inputs(self, text: str, images: np.ndarray) -> policy.Inputs:
    if self._stretches:
      size, bicubic = (self._size, self._size), Image.Resampling.BICUBIC
      resized = [Image.fromarray(it).resize(size, bicubic) for it in images]
      images = np.stack([np.asarray(it) for it in resized])
    pixels = (images.astype(np.float32) / 255 - _MEAN) / _DEVIATION
    return policy.Inputs(
      base.resize_as_torch(pixels, self._size, centred=False),
      *self._tokenizer.encode(text),
    )


class Policy(Encoder):
  """Implements `policy.Policy`. Get one from `models.load`."""

  def __init__(
    self,
    config: network.Config,
    weights: base.Weights,
    *,
    horizon: int,
    replan_steps: int,
    domain_id: int,
    chosen: Collection[str] = (),
    proprio: str = "measured",
    scalings: scaling_lib.Scalings = _UNSCALED,
    **others: Any,
  ):
    super().__init__(config.florence, weights, **others)
    self._config, alone = config, self.description
    self.scalings = scalings
    self._chosen = chosen  # The options that were not left at their defaults.
    # Stored only where they apply, so that older run folders still match.
    unusual = {"proprio": proprio} if proprio != "measured" else {}
    unusual |= {"norm_stats": scalings.digest()} if any(scalings) else {}
    self.description = dataclasses.replace(
      alone,
      cameras=network.CAMERAS,
      stack=actor_stack(config, len(network.CAMERAS), alone.stack),
      noise_shape=(horizon, network.ACTION_WIDTH),
      replan_steps=replan_steps,
      settings={
        "action_horizon": horizon,
        "replan_steps": replan_steps,
        "domain_id": domain_id,
        "view_count": config.views,
        **unusual,
        **alone.settings,
      },
      acts=True,
      absolute_actions=True,
      patches=patches.Geometry(
        math.isqrt(config.florence.view_tokens(self._size)),
        padding_before=None if self._stretches else 1.0,
        turned=network.CAMERAS[1:],
        leading=1,
      ),
      denoising_steps=config.steps,
      action_values=network.ACTION_WIDTH // 2,  # One arm.
      actions_after_prefix=True,
      sites=sites.ALL,
    )

  def for_suite(self, suite: str) -> "Policy":
    """Returns the same network with a benchmark's cameras and actions."""
    from vlatrace_jax.models.xvla import served_policy  # It extends this class.

    return (
      served_policy.Policy(self, suite) if suite in benchmarks.SERVED else self
    )

  def prepare(
    self, instruction: str, images: np.ndarray, state: np.ndarray
  ) -> policy.Inputs:
    """Resizes and tokenizes one slot of an `env.Observation`, on the host."""
    state = policy.check_state(state, 8)
    site = transform.Rotation.from_rotvec(state[3:6]).as_matrix() @ HAND_TO_SITE
    both_arms = np.zeros(network.ACTION_WIDTH)
    both_arms[:9] = [*state[:3], *site[:, 0], *site[:, 1]]
    inputs = super().prepare(instruction, images, state)
    return inputs._replace(state=self._network_state(both_arms))

  def state_after(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Returns the pose that it last commanded, if that is what it is fed."""
    if self.description.settings.get("proprio") != "commanded":
      return state
    site = transform.Rotation.from_rotvec(action[3:6]).as_matrix()
    hand = transform.Rotation.from_matrix(site @ HAND_TO_SITE.T).as_rotvec()
    return np.concatenate([action[:3], hand, state[6:]])

  def roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of each of the action transformer's tokens."""
    context = self._context_roles(inputs)
    horizon = self.description.noise_shape[0]
    return np.asarray(network.all_roles(self._config, context, horizon))

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Returns the first arm's absolute position, axis-angle and gripper."""
    actions = self.scalings.unnormalize_actions(np.asarray(actions, float))
    first, second = actions[:, 3:6], actions[:, 6:9]
    first = first / (np.linalg.norm(first, axis=1, keepdims=True) + 1e-6)
    second = second - first * (first * second).sum(axis=1, keepdims=True)
    second /= np.linalg.norm(second, axis=1, keepdims=True) + 1e-6
    matrices = np.stack([first, second, np.cross(first, second)], axis=-1)
    # Anything that is no rotation becomes NaN, and so an episode's error.
    sound = np.linalg.det(np.nan_to_num(matrices)) > 0.5
    turns = np.full((len(actions), 3), np.nan)
    turns[sound] = transform.Rotation.from_matrix(matrices[sound]).as_rotvec()
    grip = actions[:, 9:10]
    gripper = np.select([grip > 0.5, grip <= 0.5], [1, -1], np.nan)
    return np.concatenate([actions[:, :3], turns, gripper], axis=1)

  def _network_state(self, both_arms: np.ndarray) -> np.ndarray:
    width = self._config.state_width
    state = np.pad(self.scalings.normalize_state(both_arms), (0, width))
    state[_GRIPPERS] = 0  # The original hides them from the network too.
    return state[:width].astype(np.float32)

  def _context_roles(self, inputs: policy.Inputs) -> jax.Array:
    return network.context_roles(self._config, inputs)


def actor_stack(
  config: network.Config, cameras: int, encoder: knockout_lib.Stack | None
) -> knockout_lib.Stack:
  """Describes the action transformer, given how many views are cameras."""
  roles = {Role.MAIN_IMAGE, Role.ACTION}
  roles |= {Role.WRIST_IMAGE} if cameras > 1 else set()
  roles |= {Role.EMPTY_IMAGE} if config.views > cameras else set()
  roles |= {Role.SOFT_PROMPT} if config.soft_prompts else set()
  return dataclasses.replace(_stack(config.actor, roles), encoder=encoder)


def _stack(
  blocks: vit.BlocksConfig, others: Collection[Role]
) -> knockout_lib.Stack:
  roles = _TEXT.union(others)
  edges = set(itertools.product(roles, roles))
  edges -= {(Role.BOS, Role.BOS), (Role.NEWLINE, Role.NEWLINE)}
  return knockout_lib.Stack(blocks.depth, blocks.heads, frozenset(edges), _TEXT)
