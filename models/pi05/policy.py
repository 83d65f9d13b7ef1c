"""π0.5 or π0 as a policy: a network between its input and output steps."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import patches
from vlatrace_jax import policy
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import base
from vlatrace_jax.models import embodiment as embodiment_lib
from vlatrace_jax.models.pi05 import aloha
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import prompt
from vlatrace_jax.models.pi05 import recipe as recipe_lib
from vlatrace_jax.models.pi05 import statistics as statistics_lib

Role = tokens.Role

REPLAN_STEPS = 5
CALVIN_STATE_WIDTH = 7

_POSE_MASK = (True,) * 6 + (False,)  # That of `extra_delta_transform`.


class Policy(base.Policy):
  """Implements `policy.Policy`, for π0.5 and π0. Get one from `models.load`.

  Attributes:
    recipe: How it was trained.
    statistics: What its state and actions are scaled by.
    embodiment: Its robot, as the checkpoint describes it.
  """

  def __init__(
    self,
    config: network.Config,
    weights: base.Weights,
    *,
    recipe: recipe_lib.Recipe,
    tokenizer: prompt.Tokenizer,
    statistics: statistics_lib.Statistics,
    dtype: str,
    replan_steps: int,
    embodiment: embodiment_lib.Embodiment | None = None,
    **described: Any,
  ):
    super().__init__(weights)
    self._config, self._tokenizer = config, tokenizer
    self.recipe, self.statistics = recipe, statistics
    self.embodiment = robot = embodiment or embodiment_lib.Embodiment()
    acts = bool(config.expert_width)
    self._has_state_token = acts and bool(config.state_roles)
    _check_fits(config, recipe, robot, replan_steps)

    settings = {
      "action_horizon": recipe.action_horizon,
      "state_in_prompt": recipe.state_in_prompt,
      "extra_delta_transform": recipe.extra_delta_transform,
      "replan_steps": replan_steps,
      **robot.settings(),
    }
    if recipe.resize_in_float and recipe.state_in_prompt:
      settings["pad_state"] = bool(recipe.padded_state_width)
    if recipe.adapt_to_pi:
      settings["adapt_to_pi"] = True
    if recipe.extra_delta_transform:
      robot = dataclasses.replace(robot, relative=_POSE_MASK)
    self._robot = robot
    self._reads_state = (
      recipe.state_in_prompt
      or recipe.adapt_to_pi
      or any(robot.relative)
      or self._has_state_token
    )
    described |= robot.described()
    described["mixed_image_sizes"] = embodiment is not None
    if not acts:
      described["robot"] = None
    is_direct = not self._reads_state and not robot.gripper
    self.description = policy.Description(
      family=config.family,
      stack=self._stack(),
      noise_shape=(recipe.action_horizon, config.action_width),
      replan_steps=replan_steps,
      settings={
        **settings,
        "dtype": dtype,
        "tokenizer": tokenizer.digest,
        "norm_stats": statistics.digest(),
      },
      acts=acts,
      direct_image_size=config.vision.image_size if is_direct else None,
      patches=patches.Geometry(config.vision.grid, padding_before=0.5),
      denoising_steps=network.FLOW_STEPS,
      actions_after_prefix=True,
      reads_last_prefix_layer=False,
      sites=sites.ALL if acts else sites.PREFIX,
      widths=config.language.site_widths("prefix")
      | sites.widths(
        "action",
        width=config.expert_width,
        head_width=config.language.head_width,
        mlp_width=config.expert_mlp_width,
      ),
      **described,
    )

  def prepare(self, instruction: str, images: Any, state: Any) -> policy.Inputs:
    """Resizes and tokenizes one observation, on the host.

    Args:
      instruction: The task's text.
      images: One for each of `description.cameras`, as RGB bytes: an array
        `[cameras, height, width, 3]`, or a list if their sizes differ.
      state: The robot's. In LIBERO the hand's position, its axis-angle and the
        fingers' positions, `[8]`.

    Returns:
      What `encode` takes.
    """
    images = policy.check_images(images, self.description)
    if self._reads_state or state is not None:
      state = self.statistics.state.normalize(self._model_state(state))
    size = self._config.vision.image_size
    if self.recipe.resize_in_float:
      resized = base.resize_as_torch(images, size, centred=True)
    else:
      resized = np.stack(
        [base.resize_with_pad(image, size) for image in images]
      )
    inputs = policy.Inputs(resized, *self._prompt(instruction, state))
    if not self._has_state_token:
      return inputs
    padded = np.pad(state, (0, self._config.action_width - len(state)))
    return inputs._replace(state=padded.astype(np.float32))

  def prepare_probe(self, text: str, image: np.ndarray) -> policy.Inputs:
    """Prepares one image and a text, with no other camera and no state."""
    resized = base.resize_with_pad(image, self._config.vision.image_size)
    return policy.Inputs(resized[None], *self.tokenize(text))

  def tokenize(self, instruction: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and roles of a prompt without the state."""
    return self._tokenizer.encode(instruction)

  def check_instruction(self, instruction: str) -> None:
    """Leaves room for the longest state that the prompt can spell out."""
    width = len(self.statistics.state.low)
    self._prompt(
      instruction, np.ones(max(width, self.recipe.padded_state_width))
    )

  def without_language(self, inputs: policy.Inputs) -> policy.Inputs:
    """Zeroes and masks every prompt token, as LIBERO-CF does."""
    return inputs._replace(
      token_ids=np.zeros_like(inputs.token_ids),
      text_roles=np.full_like(inputs.text_roles, Role.PADDING),
    )

  def encoder_roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of each token of the prefix: cameras, padded prompt."""
    roles = network.prefix_roles(self._config, inputs, self._robot.roles)
    return np.asarray(roles)

  def roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of every token: the prefix, π0's state, the actions."""
    horizon = self.recipe.action_horizon
    suffix = network.suffix_roles(self._config, horizon=horizon)
    return np.append(self.encoder_roles(inputs), suffix)

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Turns a normalized chunk into the robot's, `[horizon, values]`."""
    actions = self.statistics.actions.unnormalize(np.asarray(actions, float))
    if any(self._robot.relative):
      state = self._model_state(state)
    actions = self._robot.to_robot(actions, state)
    if self.recipe.adapt_to_pi:
      return aloha.actions_to_robot(actions)
    return actions

  def to_env_on_device(self, actions: jax.Array) -> jax.Array:
    """Does what `to_env` does without the state, inside `jit`."""
    return self.statistics.actions.unnormalize(actions)

  def _encode(
    self, weights: Any, inputs: policy.Inputs, hooks: sites.Hooks
  ) -> tuple[Any, policy.Record]:
    return weights.encode(inputs, hooks, self._robot.roles)

  def _model_state(self, state: Any) -> np.ndarray:
    """Checks a state, and returns it in the units of the statistics."""
    width = len(self.statistics.state.low)
    if self.recipe.state_width == CALVIN_STATE_WIDTH and np.shape(state) == (
      8,
    ):
      state = state[:width]  # CALVIN's last value is the gripper's command.
    state = policy.check_state(state, width)
    return aloha.state_to_model(state) if self.recipe.adapt_to_pi else state

  def _prompt(
    self, instruction: str, state: Any
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns a prompt's ids and roles, given the normalized state."""
    recipe = self.recipe
    if self._has_state_token:
      return self._tokenizer.encode_for_pi0(
        instruction,
        most_tokens=recipe.most_tokens or prompt.PI0_MOST_TOKENS,
        tidies=recipe.tidies_text,
      )
    spelled = None
    if recipe.state_in_prompt:
      spelled = np.pad(
        state, (0, max(0, recipe.padded_state_width - len(state)))
      )
    most_tokens = recipe.most_tokens or prompt.MOST_TOKENS
    return self._tokenizer.encode(instruction, spelled, most_tokens)

  def _stack(self) -> knockout_lib.Stack:
    text = {Role.BOS, Role.INSTRUCTION, Role.NEWLINE}
    if self.recipe.state_in_prompt:
      text |= {Role.TEMPLATE, Role.PROPRIO}
    prefix = text | set(self._robot.roles)
    edges = set(itertools.product(prefix | {Role.ACTION}, prefix))
    # Each of these is one token, which always attends to itself.
    edges -= {(Role.BOS, Role.BOS), (Role.NEWLINE, Role.NEWLINE)}
    if self.recipe.action_horizon > 1:
      edges.add((Role.ACTION, Role.ACTION))
    action_tokens = {Role.ACTION}
    if self._has_state_token:
      action_tokens.add(Role.PROPRIO)
      edges |= {(Role.PROPRIO, key) for key in prefix}
      edges.add((Role.ACTION, Role.PROPRIO))
    return knockout_lib.Stack(
      depth=self._config.language.depth,
      heads=self._config.language.heads,
      edges=frozenset(edges),
      text=frozenset(text),
      cameras=self._robot.roles_by_name(),
      action_tokens=frozenset(action_tokens),
    )


def _check_fits(
  config: network.Config,
  recipe: recipe_lib.Recipe,
  robot: embodiment_lib.Embodiment,
  replan_steps: int,
) -> None:
  """Refuses settings that these weights cannot have been trained with."""
  errors.check_count("replan_steps", replan_steps)
  if replan_steps > recipe.action_horizon:
    raise errors.UserError(
      f"{errors.option('replan_steps')}={replan_steps} is more than the "
      f"action_horizon of {recipe.action_horizon}. Lower it."
    )
  if not config.expert_width:
    return
  if recipe.family not in (None, config.family):
    raise errors.UserError(
      f"The checkpoint's weights are those of {config.family}, and its config "
      f"is for {recipe.family}. Name the config that it was trained with."
    )
  if config.state_roles and recipe.state_in_prompt:
    raise errors.UserError(
      "The checkpoint is a π0, whose state is never in the prompt. Pass "
      f"{errors.option('state_in_prompt')}=false."
    )
  widest = max(robot.action_width, robot.state_width * len(config.state_roles))
  if config.action_width < widest:
    raise errors.UserError(
      f"The checkpoint predicts {config.action_width} values for an action, "
      f"and its statistics need {widest}. Check {errors.option('norm_stats')}."
    )
