"""OpenVLA and OFT as policies: networks between input and output steps."""

from collections.abc import Mapping
import copy
import dataclasses
import itertools
import logging
from typing import Any

import numpy as np
from scipy.spatial import transform

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import patches
from vlatrace_jax import policy
from vlatrace_jax import robot
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import base
from vlatrace_jax.models import benchmarks
from vlatrace_jax.models import embodiment
from vlatrace_jax.models.openvla import backbone
from vlatrace_jax.models.openvla import images as images_lib
from vlatrace_jax.models.openvla import network
from vlatrace_jax.models.openvla import oft
from vlatrace_jax.models.openvla import prompt
from vlatrace_jax.models.openvla import statistics

Role = tokens.Role

READOUTS = ("text", "action")
TWO_ARM_ACTION_WIDTH = 14

# Two arms command joint angles, which OFT scales by their whole range.
_BOUNDS = "action_bounds"
_QUANTILES, _EXTREMES = ("q01", "q99"), ("min", "max")

# The data set whose statistics a suite takes, where that is not its own name.
_TRAINING_DATA = {**benchmarks.TRAINED_ON, benchmarks.BRIDGE: "bridge_orig"}


@dataclasses.dataclass(frozen=True)
class Recipe:
  """How a checkpoint is run.

  Attributes:
    readout: Whether the last prompt token is `text` alone, or is an `action`
      query too.
    through_jpeg: Whether images pass through JPEG, as its training data did.
    center_crop: Whether they are then cropped.
    camera_count: How many of `backbone.CAMERAS` it reads.
    replan_steps: How many actions of a chunk are executed.
    crop_chosen: Whether the user set `center_crop`, so that it holds on
      every benchmark.
  """

  readout: str = "text"
  through_jpeg: bool = True
  center_crop: bool = True
  camera_count: int = 1
  replan_steps: int = 1
  crop_chosen: bool = False

  def __post_init__(self) -> None:
    if self.readout not in READOUTS:
      raise errors.unknown(errors.option("readout"), self.readout, READOUTS)
    errors.check_switch("center_crop", self.center_crop)
    errors.check_count(
      "camera_count", self.camera_count, most=len(backbone.CAMERAS)
    )


class Policy(base.Policy):
  """Implements `policy.DirectPolicy` and `policy.PerSuite`.

  Attributes:
    datasets: Its statistics, for each data set that it was trained on.
  """

  def __init__(
    self,
    config: network.Config | oft.Config,
    weights: base.Weights,
    *,
    recipe: Recipe,
    tokenizer: prompt.Tokenizer,
    datasets: statistics.PerDataset,
    dtype: str,
    origins: Mapping[str, str],
    **described: Any,
  ):
    super().__init__(weights)
    self._config, self._recipe = config, recipe
    if not isinstance(config, oft.Config):  # It is a `policy.TokenPolicy`.
      self.decode_guided = network.decode_guided
    self._tokenizer, self.datasets = tokenizer, datasets
    self._key = datasets.key
    self._bilinear = False
    self._served = ""  # The benchmark, if it is one of `benchmarks.SERVED`.
    self._state_width = getattr(config, "state_width", 0)
    self._variants: dict[tuple[str, bool, str], Policy] = {}
    self._size = config.backbone.dino.image_size
    settings: dict[str, Any] = {
      "readout": recipe.readout,
      "center_crop": recipe.center_crop,
    }
    if isinstance(config, oft.Config):
      settings |= {
        "camera_count": recipe.camera_count,
        "action_horizon": config.horizon,
        "replan_steps": recipe.replan_steps,
      }
    cameras = backbone.CAMERAS[: recipe.camera_count]
    if "second_wrist" in cameras:
      settings[base.SECOND_WRIST_ROLE] = True
      self.changed_defaults = {base.SECOND_WRIST_ROLE: False}
    self._action_width = getattr(config, "action_width", network.ACTION_WIDTH)
    if self._action_width == TWO_ARM_ACTION_WIDTH:
      self.datasets = dataclasses.replace(datasets, ends=_EXTREMES)
      settings[_BOUNDS] = "extremes"
      self.changed_defaults = {**self.changed_defaults, _BOUNDS: "quantiles"}
    trained = robot.Robot.of_widths(
      cameras, state=self._state_width, actions=self._action_width
    )
    roles = dict(zip(cameras, backbone.CAMERA_ROLES, strict=False))
    self.description = policy.Description(
      family="openvla_oft" if isinstance(config, oft.Config) else "openvla",
      cameras=cameras,
      stack=_stack(config, recipe, roles),
      noise_shape=(0,),
      replan_steps=recipe.replan_steps,
      settings=settings | {"dtype": dtype, "tokenizer": tokenizer.digest},
      origins=origins,
      direct_image_size=None if recipe.through_jpeg else self._size,
      patches=patches.Geometry(
        config.backbone.dino.grid,
        float(images_lib.CROPPED_SIDE) if recipe.center_crop else 1.0,
      ),
      actions_after_prefix=not isinstance(config, oft.Config),
      sites=sites.ALL if described.get("acts", True) else sites.PREFIX,
      widths=config.backbone.language.site_widths("prefix")
      | config.backbone.language.site_widths("action"),
      robot=trained if described.get("acts", True) else None,
      camera_aliases=embodiment.LIBERO_ALIASES,
      mixed_image_sizes=recipe.through_jpeg,
      **described,
    )

  def for_suite(self, suite: str) -> "Policy":
    """Returns the same network with the statistics that fit a suite."""
    if not self.description.acts:
      return self
    key = self.datasets.resolve(_TRAINING_DATA.get(suite, suite))
    served = suite if suite in benchmarks.SERVED else ""
    # LIBERO-CF's evaluator sends images that it has resized itself.
    bilinear = suite in benchmarks.TRAINED_ON and self._recipe.through_jpeg
    # Suites that are run alike get one policy, and so share compiled programs.
    if (key, bilinear, served) in self._variants:
      return self._variants[key, bilinear, served]
    variant = copy.copy(self)
    variant._resumed = {}
    variant._key, variant._bilinear, variant._served = key, bilinear, served
    if suite == benchmarks.ROBOTWIN:
      variant._use_extremes_unrecorded()
    state_bounds = variant.datasets.state(key) if self._state_width else None
    bounds = variant.datasets.actions(key)
    digest = bounds.digest(state_bounds)
    if not served and bounds.low[-1] < -0.5:
      logging.getLogger(__name__).warning(
        "The statistics of %s put the gripper between %.3g and %.3g. OpenVLA's "
        "is read as 0 (closed) to 1 (open), so it may move the wrong way.",
        key,
        bounds.low[-1],
        bounds.high[-1],
      )
    moves = zip(bounds.low[:-1].tolist(), bounds.high.tolist(), strict=False)
    settings = {"unnorm_key": key, "norm_stats": digest}
    if bilinear:
      settings["resize"] = "bilinear"
    elif suite == benchmarks.BRIDGE:
      settings["resize"] = "area"
    variant.description = dataclasses.replace(
      variant.description,
      suite_settings=settings,
      action_ranges=() if served else (*moves, (-1.0, 1.0)),
    )
    if suite == benchmarks.BRIDGE and not self._recipe.crop_chosen:
      variant._leave_uncropped()
    self._variants[key, bilinear, served] = variant
    return variant

  def _follow_settings(self) -> None:
    self._variants = {}
    if _BOUNDS in self._kept:
      self.datasets = dataclasses.replace(self.datasets, ends=_QUANTILES)
    stack = _stack(self._config, self._recipe, self._camera_roles())
    self.description = dataclasses.replace(self.description, stack=stack)

  def _encode(
    self, weights: Any, inputs: policy.Inputs, hooks: sites.Hooks
  ) -> tuple[Any, policy.Record]:
    if isinstance(self._config, oft.Config):
      return weights.encode(inputs, hooks, [*self._camera_roles().values()])
    return weights.encode(inputs, hooks)

  def _use_extremes_unrecorded(self) -> None:
    """RoboTwin has had them in every release, so its folders do not say so."""

    def others(settings: Mapping[str, Any]) -> dict[str, Any]:
      return {name: settings[name] for name in settings if name != _BOUNDS}

    self.datasets = dataclasses.replace(self.datasets, ends=_EXTREMES)
    self.changed_defaults = others(self.changed_defaults)
    self.description = dataclasses.replace(
      self.description, settings=others(self.description.settings)
    )

  def _leave_uncropped(self) -> None:
    self._recipe = dataclasses.replace(self._recipe, center_crop=False)
    self.description = dataclasses.replace(
      self.description,
      settings={**self.description.settings, "center_crop": False},
      patches=patches.Geometry(self._config.backbone.dino.grid),
    )

  def tokenize(self, instruction: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns a prompt's ids and roles."""
    return self._tokenizer.encode(instruction)

  def prepare(
    self, instruction: str, images: np.ndarray, state: np.ndarray
  ) -> policy.Inputs:
    """Resizes and tokenizes one observation, on the host.

    Args:
      instruction: The task's text.
      images: As `Env.observe` returns them, RGB bytes
        `[cameras, height, width, 3]`.
      state: Hand position, axis-angle and finger positions. Only OFT reads it.

    Returns:
      What `encode` takes.
    """
    recipe, resized = self._recipe, []
    for image in policy.check_images(images, self.description):
      if self._bilinear:
        image = base.resize_with_pad(image, self._size)
      elif self._served == benchmarks.BRIDGE:
        image = images_lib.resize_by_area(image, self._size)
      else:
        image = images_lib.through_jpeg(image) if recipe.through_jpeg else image
        image = images_lib.resize(image, self._size)
      resized.append(images_lib.crop(image) if recipe.center_crop else image)
    scaled = None
    if self._state_width:
      state = policy.check_state(state, self._state_width)
      scaled = (
        self.datasets.state(self._key).normalize(state).astype(np.float32)
      )
    ids, roles = self.tokenize(instruction)
    return policy.Inputs(np.stack(resized), ids, roles, scaled)

  def prepare_probe(self, text: str, image: np.ndarray) -> policy.Inputs:
    """Prepares an image, uncropped, and a text. OFT's state is mid-range."""
    width = self._state_width
    ids, roles = self._tokenizer.encode_neutral(text)
    return policy.Inputs(
      images_lib.resize(image, self._size)[None],
      ids,
      roles,
      np.zeros(width, np.float32) if width else None,
    )

  def roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of every token, the actions' included."""
    if isinstance(self._config, oft.Config):
      cameras = [*self._camera_roles().values()]
      return np.asarray(oft.roles(self._config, inputs, cameras))
    prefix = backbone.prefix_roles(self._config.backbone, inputs)
    return np.append(prefix, [Role.ACTION] * (network.ACTION_WIDTH - 1))

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Turns normalized actions into the simulator's."""
    actions = self.to_env_on_device(np.asarray(actions, float))
    if self._served == benchmarks.BRIDGE and np.isfinite(actions).all():
      return _euler_to_axis_angle(actions)
    return actions

  def to_env_on_device(self, actions: Any) -> Any:
    """Does what `to_env` does, inside `jit`."""
    actions = self.unnormalize(actions)
    if self._action_width != network.ACTION_WIDTH:
      return actions  # Another robot takes grippers as its data has them.
    return statistics.to_simulator(actions, opens=1 if self._served else -1)

  def unnormalize(self, actions: Any) -> Any:
    """Returns actions in the training data's units, gripper included."""
    return self.datasets.actions(self._key).unnormalize(actions)


def _euler_to_axis_angle(actions: np.ndarray) -> np.ndarray:
  """Turns Bridge's roll, pitch and yaw into what SimplerEnv takes."""
  rotations = transform.Rotation.from_euler("xyz", actions[:, 3:6]).as_rotvec()
  return np.concatenate([actions[:, :3], rotations, actions[:, 6:]], axis=1)


def _stack(
  config: network.Config | oft.Config,
  recipe: Recipe,
  cameras: Mapping[str, Role],
) -> knockout_lib.Stack:
  order = [Role.BOS, *cameras.values(), Role.TEMPLATE, Role.INSTRUCTION]
  order += [Role.TEMPLATE, Role.NEWLINE, Role.ACTION]
  if isinstance(config, oft.Config):  # Its attention is bidirectional.
    order += [Role.PROPRIO] if config.state_width else []
    edges = set(itertools.product(order, order))
  else:
    edges = {
      (query, key)
      for position, query in enumerate(order)
      for key in order[: position + 1]
    }
  # Each of these is one token, which always attends to itself.
  edges -= {(role, role) for role in (Role.BOS, Role.NEWLINE, Role.PROPRIO)}
  queries = {Role.ACTION}
  if recipe.readout == "action":
    queries.add(Role.NEWLINE)
  return knockout_lib.Stack(
    config.backbone.language.depth,
    config.backbone.language.heads,
    frozenset(edges),
    prefill="prefill_no_image",
    action_queries=frozenset(queries),
    cameras=cameras,
    has_film=getattr(config, "has_film", False),
  )
