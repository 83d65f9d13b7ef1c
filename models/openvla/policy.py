"""OpenVLA and OFT as policies: networks between input and output steps."""

from collections.abc import Mapping
import copy
import dataclasses
import itertools
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import patches
from vlatrace_jax import policy
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import base
from vlatrace_jax.models import benchmarks
from vlatrace_jax.models.openvla import backbone
from vlatrace_jax.models.openvla import bridge
from vlatrace_jax.models.openvla import network
from vlatrace_jax.models.openvla import oft
from vlatrace_jax.models.openvla import pictures
from vlatrace_jax.models.openvla import prompt
from vlatrace_jax.models.openvla import statistics

Role = tokens.Role

READOUTS = ("text", "action")


@dataclasses.dataclass(frozen=True)
class Recipe:
  """How a checkpoint is run.

  Attributes:
    readout: Whether the last prompt token is `text` alone, or is an `action`
      query too.
    as_trained: Whether pictures pass through JPEG, as its training data did.
    center_crop: Whether they are then cropped.
    camera_count: How many of `backbone.CAMERAS` it reads.
    replan_steps: How many actions of a chunk are executed.
    crop_chosen: Whether the user asked for `center_crop`.
  """

  readout: str = "text"
  as_trained: bool = True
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
  """Implements `policy.DirectPolicy` and `policy.PerSuite`."""

  def __init__(
    self,
    config: network.Config | oft.Config,
    weights: base.Weights,
    *,
    recipe: Recipe,
    tokenizer: prompt.Tokenizer,
    choices: statistics.Choices,
    dtype: str,
    origins: Mapping[str, str],
    **described: Any,
  ):
    super().__init__(weights)
    self._config, self._recipe = config, recipe
    if not isinstance(config, oft.Config):  # It is a `policy.TokenPolicy`.
      self.decode_guided = network.decode_guided
    self._tokenizer, self._choices = tokenizer, choices
    self._key = choices.key
    self._bilinear = False
    self._served = ""  # The benchmark, if it is one of `benchmarks.SERVED`.
    self._twins: dict[tuple[str, bool, str], Policy] = {}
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
    self.description = policy.Description(
      family="openvla_oft" if isinstance(config, oft.Config) else "openvla",
      cameras=backbone.CAMERAS[: recipe.camera_count],
      stack=_stack(config, recipe),
      noise_shape=(0,),
      replan_steps=recipe.replan_steps,
      settings=settings | {"dtype": dtype, "tokenizer": tokenizer.digest},
      origins=origins,
      direct_image_size=None if recipe.as_trained else self._size,
      patches=patches.Geometry(
        config.backbone.dino.grid,
        float(pictures.CROPPED_SIDE) if recipe.center_crop else 1.0,
      ),
      actions_after_prefix=not isinstance(config, oft.Config),
      sites=sites.ALL if described.get("acts", True) else sites.PREFIX,
      **described,
    )

  @property
  def choices(self) -> statistics.Choices:
    """Its statistics, for each data set that it was trained on."""
    return self._choices

  def for_suite(self, suite: str) -> "Policy":
    """Returns the same network with the statistics that fit a suite."""
    if not self.description.acts:
      return self
    data = {**benchmarks.TRAINED_ON, benchmarks.BRIDGE: bridge.STATISTICS}
    key = self._choices.resolve(data.get(suite, suite))
    served = suite if suite in benchmarks.SERVED else ""
    # LIBERO-CF's evaluator sends pictures that it has resized itself.
    bilinear = suite in benchmarks.TRAINED_ON and self._recipe.as_trained
    if (key, bilinear, served) in self._twins:  # They share its programs too.
      return self._twins[key, bilinear, served]
    chosen = copy.copy(self)
    chosen._key, chosen._bilinear, chosen._served = key, bilinear, served
    if (
      suite == benchmarks.ROBOTWIN
    ):  # Joint angles must keep their whole range.
      chosen._choices = dataclasses.replace(self._choices, ends=("min", "max"))
    reads_state = getattr(self._config, "state_width", 0)
    digest = chosen._choices.actions(key).digest(
      chosen._choices.state(key) if reads_state else None
    )
    settings = {"unnorm_key": key, "norm_stats": digest}
    settings |= {"resize": "bilinear"} if bilinear else {}
    settings |= {"resize": "area"} if suite == benchmarks.BRIDGE else {}
    chosen.description = dataclasses.replace(
      self.description, suite_settings=settings
    )
    if suite == benchmarks.BRIDGE and not self._recipe.crop_chosen:
      chosen._leave_uncropped()
    self._twins[key, bilinear, served] = chosen
    return chosen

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
      images: The pictures as `Env.observe` turns them, RGB bytes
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
        image = bridge.resize(image, self._size)
      else:
        image = pictures.through_jpeg(image) if recipe.as_trained else image
        image = pictures.resize(image, self._size)
      resized.append(pictures.crop(image) if recipe.center_crop else image)
    scaled = None
    if width := getattr(self._config, "state_width", 0):
      state = policy.check_state(state, width)
      scaled = self._choices.state(self._key).normalize(state).astype("f4")
    ids, roles = self.tokenize(instruction)
    return policy.Inputs(np.stack(resized), ids, roles, scaled)

  def prepare_probe(self, text: str, image: np.ndarray) -> policy.Inputs:
    """Prepares a picture, uncropped, and a text. OFT's state is mid-range."""
    width = getattr(self._config, "state_width", 0)
    ids, roles = self._tokenizer.encode_neutral(text)
    return policy.Inputs(
      pictures.resize(image, self._size)[None],
      ids,
      roles,
      np.zeros(width, np.float32) if width else None,
    )

  def roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of every token, the actions' included."""
    if isinstance(self._config, oft.Config):
      return np.asarray(oft.roles(self._config, inputs))
    prefix = backbone.prefix_roles(self._config.backbone, inputs)
    return np.append(prefix, [Role.ACTION] * (network.ACTION_WIDTH - 1))

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Turns normalized actions into the simulator's."""
    actions = self.to_env_on_device(np.asarray(actions, float))
    if self._served == benchmarks.BRIDGE and np.isfinite(actions).all():
      return bridge.with_axis_angles(actions)
    return actions

  def to_env_on_device(self, actions: Any) -> Any:
    """Does what `to_env` does, inside `jit`."""
    actions = self.unnormalize(actions)
    if self._served == benchmarks.ROBOTWIN:  # It takes the data's own grippers.
      return actions
    return statistics.to_simulator(actions, opens=1 if self._served else -1)

  def unnormalize(self, actions: Any) -> Any:
    """Returns actions in the training data's units, gripper included."""
    return self._choices.actions(self._key).unnormalize(actions)


def _stack(
  config: network.Config | oft.Config, recipe: Recipe
) -> knockout_lib.Stack:
  cameras = [backbone.role_of(it) for it in range(recipe.camera_count)]
  order = [Role.BOS, *cameras, Role.TEMPLATE, Role.INSTRUCTION, Role.TEMPLATE]
  order += [Role.NEWLINE, Role.ACTION]
  if isinstance(config, oft.Config):
    order += [Role.PROPRIO] if config.state_width else []
    edges = set(itertools.product(order, order))
  else:
    edges = {(it, key) for i, it in enumerate(order) for key in order[: i + 1]}
  edges -= {(it, it) for it in (Role.BOS, Role.NEWLINE, Role.PROPRIO)}
  queries = {Role.ACTION}
  if recipe.readout == "action":
    queries.add(Role.NEWLINE)
  return knockout_lib.Stack(
    config.backbone.language.depth,
    config.backbone.language.heads,
    frozenset(edges),
    prefill="prefill_no_image",
    action_queries=frozenset(queries),
  )
