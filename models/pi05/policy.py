"""π0.5 as a policy: its network between openpi's input and output pipelines."""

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
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import prompt
from vlatrace_jax.models.pi05 import recipe as recipe_lib
from vlatrace_jax.models.pi05 import statistics as statistics_lib

Role = tokens.Role

REPLAN_STEPS = 5
_POSE = slice(6)


class Policy(base.Policy):
  """Implements `policy.Policy`. Get one from `models.load`.

  Attributes:
    recipe: How it was trained.
    statistics: What its state and actions are scaled by.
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
    **described: Any,
  ):
    errors.check_count("replan_steps", replan_steps)
    if replan_steps > recipe.action_horizon:
      raise errors.UserError(
        f"{errors.option('replan_steps')}={replan_steps} is more than the "
        f"action_horizon of {recipe.action_horizon}. Lower it."
      )
    if 0 < config.action_width < len(statistics.actions.low):
      raise errors.UserError(
        f"The checkpoint predicts {config.action_width} values for an action, "
        f"and LIBERO needs {len(statistics.actions.low)}."
      )
    self._config = config
    super().__init__(weights)
    self.recipe = recipe
    self._tokenizer = tokenizer
    self.statistics = statistics
    lerobot_settings = {}
    if recipe.resize_in_float:
      lerobot_settings = {"pad_state": bool(recipe.padded_state_width)}
    reads_state = recipe.state_in_prompt or recipe.extra_delta_transform
    self.description = policy.Description(
      family="pi05",
      cameras=network.CAMERAS,
      stack=_stack(config, recipe),
      noise_shape=(recipe.action_horizon, config.action_width),
      replan_steps=replan_steps,
      settings={
        "action_horizon": recipe.action_horizon,
        "state_in_prompt": recipe.state_in_prompt,
        "extra_delta_transform": recipe.extra_delta_transform,
        "replan_steps": replan_steps,
        **lerobot_settings,
        "dtype": dtype,
        "tokenizer": tokenizer.digest,
        "norm_stats": statistics.digest(),
      },
      acts=bool(config.expert_width),
      direct_image_size=None if reads_state else config.vision.image_size,
      patches=patches.Geometry(config.vision.grid, padding_before=0.5),
      denoising_steps=network.FLOW_STEPS,
      action_values=len(statistics.actions.low),
      actions_after_prefix=True,
      sites=sites.ALL if config.expert_width else sites.PREFIX,
      widths=config.language.site_widths("prefix")
      | sites.widths(
        "action",
        width=config.expert_width,
        head_width=config.language.head_width,
        mlp_width=config.expert_mlp_width,
      ),
      **described,
    )

  def prepare(
    self, instruction: str, images: np.ndarray, state: np.ndarray
  ) -> policy.Inputs:
    """Resizes and tokenizes one observation, on the host.

    Args:
      instruction: The task's text.
      images: Main and wrist images as `Env.observe` returns them, RGB bytes
        `[2, height, width, 3]`.
      state: Hand position, axis-angle and finger positions, `[8]`.

    Returns:
      What `encode` takes.
    """
    images = policy.check_images(images, self.description)
    prompt_state, recipe = None, self.recipe
    if recipe.state_width == 7 and np.shape(state) == (8,):
      state = state[:7]  # CALVIN's last value is the gripper's command.
    reads_state = recipe.state_in_prompt or recipe.extra_delta_transform
    if reads_state or state is not None:
      state = policy.check_state(state, len(self.statistics.state.low))
    if recipe.state_in_prompt:
      padding = max(0, recipe.padded_state_width - len(state))
      prompt_state = np.pad(
        self.statistics.state.normalize(state), (0, padding)
      )
    size = self._config.vision.image_size
    if recipe.resize_in_float:
      resized = base.resize_as_torch(images, size, centred=True)
    else:
      resized = np.stack(
        [base.resize_with_pad(image, size) for image in images]
      )
    return policy.Inputs(
      resized, *self._tokenizer.encode(instruction, prompt_state)
    )

  def prepare_probe(self, text: str, image: np.ndarray) -> policy.Inputs:
    """Prepares one image and a text, with no other camera and no state."""
    resized = base.resize_with_pad(image, self._config.vision.image_size)
    return policy.Inputs(resized[None], *self.tokenize(text))

  def tokenize(self, instruction: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and roles of a prompt without the state."""
    return self._tokenizer.encode(instruction)

  def check_instruction(self, instruction: str) -> None:
    """Leaves room for the longest state that the prompt can spell out."""
    state = None
    if self.recipe.state_in_prompt:
      width = len(self.statistics.state.low)
      state = np.ones(max(width, self.recipe.padded_state_width))
    self._tokenizer.encode(instruction, state)

  def without_language(self, inputs: policy.Inputs) -> policy.Inputs:
    """Zeroes and masks every prompt token, as LIBERO-CF does."""
    return inputs._replace(
      token_ids=np.zeros_like(inputs.token_ids),
      text_roles=np.full_like(inputs.text_roles, Role.PADDING),
    )

  def roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of every token: cameras, padded prompt, actions."""
    prefix = network.prefix_roles(self._config, inputs)
    return np.append(prefix, [Role.ACTION] * self.recipe.action_horizon)

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Turns a normalized chunk into LIBERO's actions, `[horizon, 7]`."""
    actions = self.statistics.actions.unnormalize(np.asarray(actions, float))
    if self.recipe.extra_delta_transform:
      actions[:, _POSE] += state[_POSE]
    return actions

  def to_env_on_device(self, actions: jax.Array) -> jax.Array:
    """Does what `to_env` does without the state, inside `jit`."""
    return self.statistics.actions.unnormalize(actions)


def _stack(
  config: network.Config, recipe: recipe_lib.Recipe
) -> knockout_lib.Stack:
  text = {Role.BOS, Role.INSTRUCTION, Role.NEWLINE}
  if recipe.state_in_prompt:
    text |= {Role.TEMPLATE, Role.PROPRIO}
  prefix = text | {tokens.OF_CAMERA[camera] for camera in network.CAMERAS}
  edges = set(itertools.product(prefix | {Role.ACTION}, prefix))
  # Each of these is one token, which always attends to itself.
  edges -= {(Role.BOS, Role.BOS), (Role.NEWLINE, Role.NEWLINE)}
  if recipe.action_horizon > 1:
    edges.add((Role.ACTION, Role.ACTION))
  return knockout_lib.Stack(
    config.language.depth,
    config.language.heads,
    frozenset(edges),
    frozenset(text),
  )
