"""What a sweep needs from a vision-language-action model."""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import observations
from vlatrace_jax import patches as patches_lib
from vlatrace_jax import robot as robot_lib
from vlatrace_jax import sites as sites_lib


@dataclasses.dataclass(frozen=True)
class Description:
  """What is known of a policy before its weights are read.

  Attributes:
    family: Such as `pi05`.
    cameras: The names of the cameras that it reads, in order.
    stack: The transformer that knockouts act on.
    noise_shape: The shape of the normal noise that one call takes.
    replan_steps: How many actions of a call are executed.
    settings: Every choice that alters its actions, by the flag that sets it.
      Files appear as digests.
    origins: Where its files and settings came from, for people to read.
    published_rates: A released checkpoint's success rates, by suite.
    suites: The suites that it was made for, if its checkpoint says.
    acts: False for a vision-language model, which has `encode` only.
    light: Whether it is so small that a call for one episode is mostly
      overhead, so that it runs in larger batches.
    direct_image_size: The side of the images that it takes without resizing, if
      it is a `DirectPolicy`.
    suite_settings: Like `settings`, for what `for_suite` chose.
    absolute_actions: Whether an action is a pose to reach, not a move.
    env_seed: The one used in its family's published LIBERO evaluation.
    patches: Where its image tokens lie, if it is a `RecordsAttention`.
    denoising_steps: How often its action queries attend in one call, or 0 if
      its taps have no axis of steps.
    action_values: How many values of a normalized action are used, if not all.
    actions_after_prefix: Whether `encode` has no action queries, so that
      generation knockouts can share its context.
    pictures_bypass_attention: Whether images also reach the actions by a path
      that no knockout can block, such as FiLM.
    sites: Those of `sites.ALL` that can be captured and edited. Only the
      built-in families have any.
    tasks: The tasks that it learned, by suite, if its checkpoint says. A sweep
      runs those by default.
    robot: The cameras, state and actions that it was trained on, if known. It
      is refused by an environment whose robot has another shape.
    camera_aliases: Other names under which a frame may have an image, such as
      those of its dataset, each with the one of `cameras` that it stands for.
    action_ranges: Where each value of `to_env` lay in training, if known.
    mixed_image_sizes: Whether its cameras may differ in size. If they do,
      `prepare` is given a list of images in place of one array.
    widths: The size of the last axis of each site but `attention`.
    reads_last_prefix_layer: False if actions take only that layer's keys and
      values, and nothing that comes after its attention.
  """

  family: str
  cameras: tuple[str, ...]
  stack: knockout_lib.Stack
  noise_shape: tuple[int, ...] = (0,)
  replan_steps: int = 1
  settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  origins: Mapping[str, str] = dataclasses.field(default_factory=dict)
  published_rates: Mapping[str, float] = dataclasses.field(default_factory=dict)
  suites: tuple[str, ...] = ()
  acts: bool = True
  light: bool = False
  direct_image_size: int | None = None
  suite_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  absolute_actions: bool = False
  env_seed: int = 7
  patches: patches_lib.Geometry | None = None
  denoising_steps: int = 0
  action_values: int | None = None
  actions_after_prefix: bool = False
  pictures_bypass_attention: bool = False
  sites: tuple[str, ...] = ()
  tasks: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
  robot: robot_lib.Robot | None = None
  camera_aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
  action_ranges: tuple[robot_lib.Range, ...] = ()
  mixed_image_sizes: bool = False
  widths: Mapping[str, int] = dataclasses.field(default_factory=dict)
  reads_last_prefix_layer: bool = True


def summarize(description: Description) -> str:
  """Returns a policy's `repr`, without reading its weights."""
  name = description.origins.get("checkpoint", description.family)
  facts = [
    description.family,
    f"{description.stack.depth} layers of {description.stack.heads} heads",
    f"cameras {' and '.join(description.cameras)}",
    f"replan_steps={description.replan_steps}"
    if description.acts
    else "does not act",
  ]
  return f"<Policy {name!r}: {', '.join(facts)}>"


Taps = sites_lib.Taps


class Inputs(NamedTuple):
  """One observation, ready for the device.

  Attributes:
    images: RGB at the model's size, `[cameras, height, width, 3]`.
    token_ids: The prompt, padded to one of a few lengths, `[text]`.
    text_roles: The role of each of those tokens, `[text]`.
    state: The robot's, for a model that reads it apart from the prompt.
  """

  images: Any
  token_ids: Any
  text_roles: Any
  state: Any = None


Record = dict[str, jax.Array]


class Policy(Protocol):
  """A model. `encode` and `decode` are pure, for one example; `vmap` them.

  A user's own may leave out `digest`, `release`, `to_env` and the `taps`.
  """

  @property
  def description(self) -> Description:
    """Its static description."""

  @property
  def weights(self) -> Any:
    """Its weights on the device, read on first use."""

  @property
  def digest(self) -> str:
    """A digest of the weights. It changes whenever they do."""

  def release(self) -> None:
    """Frees the weights, so that another checkpoint fits in memory."""

  def prepare(
    self, instruction: str, images: np.ndarray, state: np.ndarray
  ) -> Inputs:
    """Resizes and tokenizes one slot of an `env.Observation`, on the host."""

  def encode(
    self,
    weights: Any,
    inputs: Inputs,
    knockout: knockout_lib.Knockout,
    *,
    taps: Taps = ...,
  ) -> tuple[Any, Record]:
    """Returns the context that actions are decoded from, and any taps."""

  def decode(
    self,
    weights: Any,
    context: Any,
    noise: jax.Array,
    knockout: knockout_lib.Knockout,
    *,
    taps: Taps = ...,
  ) -> tuple[jax.Array, Record]:
    """Returns a chunk of normalized actions, and any taps."""

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Turns a normalized chunk into the simulator's actions, on the host."""


def encode(
  policy: Policy, weights: Any, inputs: Inputs, hooks: sites_lib.Hooks
) -> tuple[Any, Record]:
  """Calls any policy's `encode` with hooks, and refuses sites that it lacks."""
  if policy.description.stack.encoder is not None:
    hooks = hooks.replace(blocked_tokens=hooks.encoder_blocked_tokens)
  keywords = _keywords(policy, hooks)
  return policy.encode(weights, inputs, hooks.knockout, **keywords)


def decode(
  policy: Policy,
  weights: Any,
  context: Any,
  noise: jax.Array,
  hooks: sites_lib.Hooks,
) -> tuple[jax.Array, Record]:
  """Calls any policy's `decode` with the hooks that `encode` was given."""
  keywords = _keywords(policy, hooks)
  if hooks.blocked_by_step is not None:
    keywords["blocked_by_step"] = hooks.blocked_by_step
  return policy.decode(weights, context, noise, hooks.knockout, **keywords)


def decode_guided(
  policy: Any,
  weights: tuple[Any, Any],
  contexts: tuple[Any, Any],
  hooks: sites_lib.Hooks,
  strength: jax.Array,
) -> jax.Array:
  """Calls a `TokenPolicy`'s `decode_guided`, which records nothing."""
  keywords = _keywords(policy, hooks.without_recording())
  return policy.decode_guided(
    weights, contexts, hooks.knockout, strength, **keywords
  )


def _keywords(policy: Policy, hooks: sites_lib.Hooks) -> dict[str, Any]:
  """Returns only the keywords in use, since a user's policy may take none."""
  sites_lib.check(hooks.sites, policy.description.sites)
  keywords: dict[str, Any] = {}
  if hooks.blocked_tokens is not None:
    keywords["blocked_tokens"] = hooks.blocked_tokens
  if hooks.edits:
    keywords["edits"] = hooks.edits
  if hooks.capture:
    keywords["capture"] = hooks.capture
  if hooks.taps != sites_lib.NO_TAPS:
    keywords["taps"] = hooks.taps
  return keywords


class DirectPolicy(Policy, Protocol):
  """A policy that needs the host for nothing but tokenizing an instruction."""

  def tokenize(self, instruction: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns `Inputs.token_ids` and `Inputs.text_roles`."""

  def to_env_on_device(self, actions: jax.Array) -> jax.Array:
    """Does what `to_env` does, inside `jit`."""


class RecordsAttention(Policy, Protocol):
  """A policy whose attention can be recorded."""

  def roles(self, inputs: Inputs) -> np.ndarray:
    """Returns the role of each key of the action queries."""

  def encoder_roles(self, inputs: Inputs) -> np.ndarray:
    """Returns the role of each key of the prompt's slots, and perhaps more."""

  def token_strings(self, token_ids: Sequence[int]) -> list[str]:
    """Returns each token as a text."""


@runtime_checkable
class PromptDropper(Protocol):
  """A policy that has its own way of acting without language."""

  def without_language(self, inputs: Inputs) -> Inputs:
    """Takes the inputs of an empty instruction, and removes the prompt."""


@runtime_checkable
class TokenPolicy(Protocol):
  """An autoregressive policy, whose two branches are mixed as logits."""

  def decode_guided(
    self,
    weights: tuple[Any, Any],
    contexts: tuple[Any, Any],
    knockout: knockout_lib.Knockout,
    strength: jax.Array,
  ) -> jax.Array:
    """Decodes the branches with and without language on shared tokens."""


def mix(first: Any, second: Any, weight: Any) -> Any:
  """Returns second + weight * (first − second), in a form exact at 0 and 1."""
  return weight * first + (1 - weight) * second


guide = mix  # Its name in earlier releases.


class Encoder(Policy, Protocol):
  """A model whose representations can be probed. It need not act."""

  def prepare_probe(self, text: str, image: np.ndarray) -> Inputs:
    """Prepares one image and a neutral text, the same for every checkpoint."""


@runtime_checkable
class PerSuite(Protocol):
  """A policy whose statistics depend on the suite."""

  def for_suite(self, suite: str) -> Policy:
    """Returns the policy to run on a suite. It reads no weights."""


@runtime_checkable
class PerSuiteCheckpoint(PerSuite, Protocol):
  """A model with a checkpoint for each suite, which is no policy itself."""

  @property
  def pattern(self) -> str:
    """The checkpoints' name, with `{suite}` in it."""


# Their names in earlier releases.
Watchable = RecordsAttention
Pattern = PerSuiteCheckpoint


def for_suite(policy: Any, suite: str) -> Policy:
  """Returns the policy to run on a suite, for whatever `models.load` gave."""
  return policy.for_suite(suite) if isinstance(policy, PerSuite) else policy


# Keys of `Description.origins` that results repeat: the defaults that an older
# folder has kept, and who published `Description.published_rates`.
KEPT_DEFAULTS, RATES_SOURCE = "kept_defaults", "published_rates"
# The origin that warns of a path to the actions which no knockout can block.
UNBLOCKED_PATH = "unblocked_path"


@runtime_checkable
class HasChangedDefaults(Protocol):
  """A policy whose defaults may differ from those of an older run folder."""

  def resuming(self, stored: Mapping[str, Any]) -> Any:
    """Returns it with the earlier defaults that a folder's settings show."""


def resuming(policy: Any, stored: Mapping[str, Any]) -> Any:
  """Returns a policy as it must be to add to a folder with these settings."""
  # Ask its class: a user's wrapper may forward attributes to one of ours, whose
  # answer would then drop the wrapper.
  if stored and issubclass(type(policy), HasChangedDefaults):
    return policy.resuming(stored)
  return policy


@runtime_checkable
class ReadsLastAction(Protocol):
  """A policy that may be fed the pose that it commanded, not the robot's."""

  def state_after(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Returns its state, given the measured one and the last action run."""


class Capabilities(NamedTuple):
  """Which of the optional protocols a policy implements.

  Attributes:
    drops_prompt: Whether it is a `PromptDropper`.
    is_autoregressive: Whether it is a `TokenPolicy`.
    reads_last_action: Whether it is a `ReadsLastAction`.
  """

  drops_prompt: bool
  is_autoregressive: bool
  reads_last_action: bool


def capabilities(policy: Any) -> Capabilities:
  """Looks at a policy's members. Call it once, before a run."""
  return Capabilities(
    drops_prompt=isinstance(policy, PromptDropper),
    is_autoregressive=isinstance(policy, TokenPolicy),
    # Unlike `isinstance`, this sees through a wrapper that forwards attributes.
    reads_last_action=isinstance(policy, ReadsLastAction),
  )


def fed_state(policy: Any, state: Any, last_action: np.ndarray | None) -> Any:
  """Returns the state that a policy is given, where `state` was measured."""
  if last_action is not None and isinstance(policy, ReadsLastAction):
    return policy.state_after(state, last_action)
  return state


def check_state(state: Any, width: int) -> np.ndarray:
  """Returns one frame's state, or raises if its width is wrong."""
  if state is None:
    raise errors.UserError(
      f"This policy reads the robot's state. Give the frame its {width} values."
    )
  state = np.asarray(state, float)
  if state.shape != (width,):
    raise errors.UserError(
      f"The state has shape {state.shape}, not ({width},)."
    )
  return state


def images_of(frame: observations.Frame, description: Description) -> Any:
  """Returns a frame's images as the policy's `prepare` takes them."""
  frame = frame.renamed(description.camera_aliases)
  images = [frame.image(camera) for camera in description.cameras]
  if description.mixed_image_sizes and _sizes_differ(images):
    return images
  return frame.stacked(description.cameras)


def _sizes_differ(images: Sequence[Any]) -> bool:
  return len({np.shape(image) for image in images}) > 1


def check_images(images: Any, description: Description) -> Any:
  """Returns one frame's images, or raises if their shape is wrong."""
  if isinstance(images, list | tuple) and _sizes_differ(images):
    if len(images) != len(description.cameras):
      raise errors.UserError(
        f"There are {len(images)} images; this policy takes one for each of "
        f"{', '.join(description.cameras)}."
      )
    frame = observations.Frame.from_stacked("", description.cameras, images)
    return images_of(frame, description)
  images, cameras = np.asarray(images), description.cameras
  shape = (len(cameras), 3)
  if images.dtype != np.uint8 or images.ndim != 4 or images.shape[::3] != shape:
    raise errors.UserError(
      f"Images are {images.dtype}{list(images.shape)}; this policy takes the "
      f"{' and '.join(cameras)} images as uint8[{len(cameras)}, height, "
      "width, 3]."
    )
  return images


def notes_in(origins: Mapping[str, str]) -> list[str]:
  """Returns what a model's origins tell a reader of its results."""
  names = (KEPT_DEFAULTS, UNBLOCKED_PATH)
  return [f"{origins[name]}." for name in names if origins.get(name)]
