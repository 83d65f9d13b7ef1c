"""X-VLA as a policy: its network between its input and output steps."""

from collections.abc import Collection, Mapping
import dataclasses
import itertools
import logging
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.spatial import transform

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import patches
from vlatrace_jax import policy
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import base
from vlatrace_jax.models import benchmarks
from vlatrace_jax.models import embodiment as embodiment_lib
from vlatrace_jax.models import vit
from vlatrace_jax.models.xvla import florence
from vlatrace_jax.models.xvla import network
from vlatrace_jax.models.xvla import prompt
from vlatrace_jax.models.xvla import scaling as scaling_lib

Role = tokens.Role

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
# X-VLA deals in the grip site's orientation, and LIBERO's state in the hand's.
HAND_TO_SITE = np.array([[0.0, 1, 0], [-1, 0, 0], [0, 0, 1]])
_GRIPPERS = [9, 19]
_TURNED = ("wrist",)
_UNSCALED = scaling_lib.Scalings()
_TEXT = frozenset({Role.BOS, Role.INSTRUCTION, Role.NEWLINE, Role.PADDING})


class _Setup(NamedTuple):
  """How its authors run it on a served benchmark."""

  cameras: int
  domain_id: int
  replan_steps: int


_SERVED_CAMERAS = ("main", "wrist", "second_wrist")
_PUBLISHED_SETUPS = {
  benchmarks.CALVIN: _Setup(cameras=2, domain_id=2, replan_steps=20),
  benchmarks.BRIDGE: _Setup(cameras=1, domain_id=0, replan_steps=30),
  benchmarks.ROBOTWIN: _Setup(cameras=3, domain_id=6, replan_steps=30),
}


class Encoder(base.Policy):
  """Florence-2 alone, which has `encode` only."""

  centers_images = True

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
    self._stretches = stretches  # Its authors stretch, and lerobot pads.
    self.description = policy.Description(
      family="xvla",
      cameras=("main",),
      stack=_stack(config.encoder, {Role.MAIN_IMAGE}),
      noise_shape=(0,),
      replan_steps=1,
      settings={"dtype": dtype, "tokenizer": tokenizer.digest},
      acts=False,
      sites=sites.PREFIX,
      widths=config.encoder.site_widths("prefix"),
      **described,
    )

  def prepare(
    self, instruction: str, images: np.ndarray, state: np.ndarray
  ) -> policy.Inputs:
    """Resizes and tokenizes one slot of an `env.Observation`, on the host."""
    images = policy.check_images(images, self.description)
    # LIBERO's images reach us rotated by 180 degrees. X-VLA was trained with
    # only the main one rotated, so the wrist's is turned back.
    turned = [
      image[::-1, ::-1] if camera in _TURNED else image
      for camera, image in zip(self.description.cameras, images, strict=True)
    ]
    return self._inputs(instruction, turned)

  def prepare_probe(self, text: str, image: np.ndarray) -> policy.Inputs:
    """Prepares one image and a text, for Florence-2 alone."""
    return self._inputs(text, image[None])

  def encoder_roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of each of the encoder's tokens."""
    count = self._florence.view_tokens(self._size)
    role = next(iter(self._camera_roles().values()))
    return np.asarray(florence.encoder_roles(count, inputs.text_roles, role))

  def _inputs(self, text: str, images: Any) -> policy.Inputs:
    pixels = []
    for image in images:
      if self._stretches:
        size, bicubic = (self._size, self._size), Image.Resampling.BICUBIC
        image = np.asarray(Image.fromarray(image).resize(size, bicubic))
      image = image.astype(np.float32) / 255
      if self.centers_images:
        image = (image - _IMAGENET_MEAN) / _IMAGENET_STD
      pixels.append(image)
    return policy.Inputs(
      base.resize_as_torch(pixels, self._size, centred=False),
      *self._tokenizer.encode(text),
    )


class Policy(Encoder):
  """Implements `policy.Policy` for LIBERO. Get one from `models.load`.

  Attributes:
    scalings: What its state and actions are scaled by, if anything.
    embodiment: Its robot.
  """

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
    embodiment: embodiment_lib.Embodiment | None = None,
    **others: Any,
  ):
    super().__init__(config.florence, weights, **others)
    self._config, of_encoder = config, self.description
    self.scalings = scalings
    self.embodiment = embodiment or embodiment_lib.Embodiment()
    self._chosen = chosen  # The options that were not left at their defaults.
    # Stored only where they apply, so that older run folders still match.
    optional = {"proprio": proprio} if proprio != "measured" else {}
    optional |= {"norm_stats": scalings.digest()} if any(scalings) else {}
    of_robot = self.embodiment.described()
    # The network's values are those of one arm.
    of_robot["action_values"] = network.ACTION_WIDTH // 2
    self.description = dataclasses.replace(
      of_encoder,
      stack=_actor_stack(
        config, self.embodiment.roles_by_name(), len(self.embodiment.cameras)
      ),
      noise_shape=(horizon, network.ACTION_WIDTH),
      replan_steps=replan_steps,
      settings={
        "action_horizon": horizon,
        "replan_steps": replan_steps,
        "domain_id": domain_id,
        "view_count": config.views,
        **optional,
        **self.embodiment.settings(),
        **of_encoder.settings,
      },
      acts=True,
      absolute_actions=True,
      patches=patches.Geometry(
        math.isqrt(config.florence.view_tokens(self._size)),
        padding_before=None if self._stretches else 1.0,
        turned=_TURNED,
        leading=1,
      ),
      denoising_steps=config.steps,
      actions_after_prefix=True,
      sites=sites.ALL,
      widths={**of_encoder.widths, **config.actor.site_widths("action")},
      **of_robot,
    )

  def for_suite(self, suite: str) -> "Policy":
    """Returns the same network with a benchmark's cameras and actions."""
    return ServedPolicy(self, suite) if suite in benchmarks.SERVED else self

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
    cameras = [*self._camera_roles().values()]
    context = network.context_roles(self._config, inputs, cameras)
    horizon = self.description.noise_shape[0]
    return np.asarray(network.all_roles(self._config, context, horizon))

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Returns the first arm's absolute position, axis-angle and gripper."""
    actions = self.scalings.unnormalize_actions(np.asarray(actions, float))
    # It predicts two columns of a rotation matrix. Make them orthonormal.
    first, second = actions[:, 3:6], actions[:, 6:9]
    first = first / (np.linalg.norm(first, axis=1, keepdims=True) + 1e-6)
    second = second - first * (first * second).sum(axis=1, keepdims=True)
    second /= np.linalg.norm(second, axis=1, keepdims=True) + 1e-6
    matrices = np.stack([first, second, np.cross(first, second)], axis=-1)
    # A degenerate rotation becomes NaN, which ends the episode as an error.
    valid = np.linalg.det(np.nan_to_num(matrices)) > 0.5
    rotations = np.full((len(actions), 3), np.nan)
    rotations[valid] = transform.Rotation.from_matrix(
      matrices[valid]
    ).as_rotvec()
    grip = actions[:, 9:10]
    gripper = np.select([grip > 0.5, grip <= 0.5], [1, -1], np.nan)
    return np.concatenate([actions[:, :3], rotations, gripper], axis=1)

  def _network_state(self, both_arms: np.ndarray) -> np.ndarray:
    width = self._config.state_width
    state = np.pad(self.scalings.normalize_state(both_arms), (0, width))
    state[_GRIPPERS] = 0  # The original hides them from the network too.
    return state[:width].astype(np.float32)

  def _encode(
    self, weights: Any, inputs: policy.Inputs, hooks: sites.Hooks
  ) -> tuple[Any, policy.Record]:
    return weights.encode(inputs, hooks, [*self._camera_roles().values()])


class ServedPolicy(Policy):
  """X-VLA outside LIBERO, as its authors serve it: 20 values in, and 20 out.

  The benchmark's adapter converts both, since each lays out rotations and
  grippers in its own way. Get one from `Policy.for_suite`.
  """

  def __init__(self, of_libero: Policy, suite: str):
    vars(self).update(vars(of_libero))
    # The authors trained lerobot's checkpoints too, on stretched images.
    self._stretches = True
    described, usual = of_libero.description, _PUBLISHED_SETUPS[suite]
    if described.cameras[0] == "wrist":
      raise errors.UserError(
        f"This X-VLA was trained with the wrist camera first, and {suite} has "
        "the main one first. Use a checkpoint that was trained for it."
      )
    if self._config.views < usual.cameras:
      raise errors.UserError(
        f"{suite} has {usual.cameras} cameras, and this X-VLA takes "
        f"{self._config.views} views. Raise {errors.option('view_count')}."
      )
    if (domain := described.settings["domain_id"]) != usual.domain_id:
      logging.getLogger(__name__).warning(
        "X-VLA runs in domain %d, and the released models know %s as domain "
        "%d. Check %s.",
        domain,
        suite,
        usual.domain_id,
        errors.option("domain_id"),
      )
    replan = described.replan_steps
    if "replan_steps" not in self._chosen:
      replan = min(replan, usual.replan_steps)
    # These benchmarks' adapters always feed it the pose that it commanded.
    settings = {**described.settings, "replan_steps": replan}
    if not settings.pop("proprio", None) and "proprio" in self._chosen:
      raise errors.UserError(
        f"On {suite}, X-VLA is always fed the pose that it commanded. Leave "
        f"out {errors.option('proprio')}."
      )
    settings.pop("camera_names", None)
    cameras = _SERVED_CAMERAS[: usual.cameras]
    self.changed_defaults, self.reopen_as_before = {}, None
    self._resumed = {}
    if "second_wrist" in cameras:
      settings[base.SECOND_WRIST_ROLE] = True
      self.changed_defaults = {base.SECOND_WRIST_ROLE: False}
    assert described.patches is not None
    self.description = dataclasses.replace(
      described,
      cameras=cameras,
      robot=None,  # The benchmark's adapter converts its values.
      camera_aliases={},
      replan_steps=replan,
      settings=settings,
      suite_settings={"resize": "bicubic"},
      patches=patches.Geometry(described.patches.grid, leading=1),
      action_values=None if suite == benchmarks.ROBOTWIN else 10,
    )
    self._follow_settings()

  def prepare(
    self, instruction: str, images: np.ndarray, state: np.ndarray
  ) -> policy.Inputs:
    """Resizes and tokenizes one observation. No image is rotated."""
    images = policy.check_images(images, self.description)
    state = policy.check_state(state, network.ACTION_WIDTH)
    inputs = self._inputs(instruction, images)
    return inputs._replace(state=self._network_state(state))

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Returns both arms' position, two columns of a rotation, and gripper."""
    return self.scalings.unnormalize_actions(np.asarray(actions, float))

  def _follow_settings(self) -> None:
    cameras = self._camera_roles()
    stack = _actor_stack(self._config, cameras, len(cameras))
    self.description = dataclasses.replace(self.description, stack=stack)


def _actor_stack(
  config: network.Config, cameras: Mapping[str, Role], count: int
) -> knockout_lib.Stack:
  """Describes both transformers.

  Args:
    config: Sizes.
    cameras: `Stack.cameras`, beginning with the one that the encoder reads.
    count: How many of the views are cameras.
  """
  roles = {*cameras.values(), Role.ACTION}
  roles |= {Role.EMPTY_IMAGE} if config.views > count else set()
  roles |= {Role.SOFT_PROMPT} if config.soft_prompts else set()
  encoder = _stack(config.florence.encoder, [*cameras.values()][:1])
  return dataclasses.replace(
    _stack(config.actor, roles),
    encoder=dataclasses.replace(encoder, cameras=cameras),
    cameras=cameras,
  )


def _stack(
  blocks: vit.BlocksConfig, others: Collection[Role]
) -> knockout_lib.Stack:
  roles = _TEXT.union(others)
  edges = set(itertools.product(roles, roles))
  edges -= {(Role.BOS, Role.BOS), (Role.NEWLINE, Role.NEWLINE)}
  return knockout_lib.Stack(blocks.depth, blocks.heads, frozenset(edges), _TEXT)
