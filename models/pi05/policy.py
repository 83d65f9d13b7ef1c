"""π0.5 as a policy: its network between openpi's input and output pipelines."""

from collections.abc import Callable
import functools
import itertools
from typing import Any

import jax
import numpy as np
from PIL import Image

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy
from vlatrace_jax import tokens
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import prompt
from vlatrace_jax.models.pi05 import recipe as recipe_lib
from vlatrace_jax.models.pi05 import statistics as statistics_lib

Role = tokens.Role

REPLAN_STEPS = 5
_POSE = slice(6)
_NO_TAPS = policy.Taps()


class Policy:
  """Implements `policy.Policy`. Get one from `models.load`."""

  def __init__(
    self,
    config: network.Config,
    read_weights: Callable[[], tuple[network.Network, str]],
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
        f"replan_steps={replan_steps} is more than the action_horizon of "
        f"{recipe.action_horizon}. Lower --replan_steps."
      )
    if config.action_width < len(statistics.actions.low):
      raise errors.UserError(
        f"The checkpoint predicts {config.action_width} values for an action, "
        f"and LIBERO needs {len(statistics.actions.low)}."
      )
    self._config = config
    self._read_weights = functools.cache(read_weights)
    self._recipe = recipe
    self._tokenizer = tokenizer
    self._statistics = statistics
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
        "dtype": dtype,
        "tokenizer": tokenizer.digest,
        "norm_stats": statistics.digest(),
      },
      acts=bool(config.expert_width),
      direct_image_size=None if reads_state else config.vision.image_size,
      **described,
    )

  @property
  def weights(self) -> network.Network:
    """The weights on the device, read on first use."""
    return self._read_weights()[0]

  @property
  def digest(self) -> str:
    """A digest of the stored weights."""
    return self._read_weights()[1]

  def prepare(
    self, instruction: str, images: np.ndarray, state: np.ndarray
  ) -> policy.Inputs:
    """Resizes and tokenizes one observation, on the host.

    Args:
      instruction: The task's text.
      images: Main and wrist pictures as `Env.observe` turns them, RGB bytes
        `[2, height, width, 3]`.
      state: Hand position, axis-angle and finger positions, `[8]`.

    Returns:
      What `encode` takes.
    """
    images = policy.check_images(images, self.description)
    state = np.asarray(state)
    if state.shape != self._statistics.state.low.shape:
      raise errors.UserError(f"The state has shape {state.shape}, not (8,).")
    spelled = None
    if self._recipe.state_in_prompt:
      spelled = self._statistics.state.normalize(state)
    size = self._config.vision.image_size
    return policy.Inputs(
      np.stack([_resize_with_pad(image, size) for image in images]),
      *self._tokenizer.encode(instruction, spelled),
    )

  def tokenize(self, instruction: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and roles of a prompt without the state."""
    return self._tokenizer.encode(instruction)

  def roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of every token: cameras, padded prompt, actions."""
    prefix = network.prefix_roles(self._config, inputs.text_roles)
    return np.append(prefix, [Role.ACTION] * self._recipe.action_horizon)

  def encode(
    self,
    weights: network.Network,
    inputs: policy.Inputs,
    knockout: knockout_lib.Knockout,
    *,
    blocked_tokens: Any = None,
    taps: policy.Taps = _NO_TAPS,
  ) -> tuple[network.Context, policy.Record]:
    """Runs the prefix, once for each replan.

    Args:
      weights: `self.weights`.
      inputs: What `prepare` returned.
      knockout: Edges to remove, by role.
      blocked_tokens: Edges to remove, by token in the order of `roles`,
        `[layers, queries, keys]`.
      taps: What to record.

    Returns:
      The context, and with `taps.hidden` the states `hidden`,
      `[layers + 1, prefix, width]`, and `final`, after the last norm.
    """
    return weights.encode(inputs, knockout, blocked_tokens, taps)

  def decode(
    self,
    weights: network.Network,
    context: network.Context,
    noise: jax.Array,
    knockout: knockout_lib.Knockout,
    *,
    blocked_tokens: Any = None,
    taps: policy.Taps = _NO_TAPS,
  ) -> tuple[jax.Array, policy.Record]:
    """Samples a chunk of actions.

    Args:
      weights: `self.weights`.
      context: What `encode` returned.
      noise: Standard normal, of `description.noise_shape`.
      knockout: As for `encode`.
      blocked_tokens: As for `encode`.
      taps: What to record.

    Returns:
      Normalized actions, shaped like `noise`, and the taps, each with a leading
      axis of flow steps; `attention` is `[steps, layers, actions, tokens]`.
    """
    return weights.decode(context, noise, knockout, blocked_tokens, taps)

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Turns a normalized chunk into LIBERO's actions, `[horizon, 7]`."""
    actions = self._statistics.actions.unnormalize(np.asarray(actions, float))
    if self._recipe.extra_delta_transform:
      actions[:, _POSE] += state[_POSE]
    return actions

  def to_env_on_device(self, actions: jax.Array) -> jax.Array:
    """Does what `to_env` does without the state, inside `jit`."""
    return self._statistics.actions.unnormalize(actions)


def _stack(
  config: network.Config, recipe: recipe_lib.Recipe
) -> knockout_lib.Stack:
  text = {Role.BOS, Role.INSTRUCTION, Role.NEWLINE}
  if recipe.state_in_prompt:
    text |= {Role.TEMPLATE, Role.PROPRIO}
  prefix = text | tokens.IMAGE
  edges = set(itertools.product(prefix | {Role.ACTION}, prefix))
  edges -= {(Role.BOS, Role.BOS), (Role.NEWLINE, Role.NEWLINE)}
  if recipe.action_horizon > 1:
    edges.add((Role.ACTION, Role.ACTION))
  return knockout_lib.Stack(
    config.language.depth,
    config.language.heads,
    frozenset(edges),
    frozenset(text),
  )


def _resize_with_pad(image: np.ndarray, size: int) -> np.ndarray:
  height, width, _ = image.shape
  ratio = max(height, width) / size
  fitted = (int(width / ratio), int(height / ratio))
  canvas = Image.new("RGB", (size, size))
  canvas.paste(
    Image.fromarray(image).resize(fitted, Image.Resampling.BILINEAR),
    ((size - fitted[0]) // 2, (size - fitted[1]) // 2),
  )
  return np.asarray(canvas)
