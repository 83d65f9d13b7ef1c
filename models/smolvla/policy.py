"""SmolVLA as a policy, between lerobot's processors, and its backbone alone."""

from collections.abc import Mapping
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
from vlatrace_jax.models.checkpoints import lerobot_processors
from vlatrace_jax.models.smolvla import backbone
from vlatrace_jax.models.smolvla import network
from vlatrace_jax.models.smolvla import prompt

Role = tokens.Role

_TEXT = frozenset({Role.INSTRUCTION, Role.NEWLINE})


class Encoder(base.Policy):
  """Implements `policy.Encoder`, for SmolVLM2 or a SmolVLA's backbone."""

  def __init__(
    self,
    config: backbone.Config,
    weights: base.Weights,
    *,
    tokenizer: prompt.Tokenizer,
    dtype: str,
    **described: Any,
  ):
    super().__init__(weights)
    self._backbone, self._tokenizer = config, tokenizer
    self.description = policy.Description(
      family="smolvla",
      cameras=("main",),
      stack=knockout_lib.Stack(
        depth=config.language.depth,
        heads=config.language.heads,
        edges=_prefix_edges(config),
        text=_TEXT,
      ),
      settings={"dtype": dtype, "tokenizer": tokenizer.digest},
      acts=False,
      patches=patches.Geometry(config.grid, padding_before=1.0),
      sites=sites.PREFIX,
      widths=config.language.site_widths("prefix"),
      **described,
    )

  def prepare_probe(self, text: str, image: np.ndarray) -> policy.Inputs:
    """Prepares one image and a text. Neither reads the state, so that is 0."""
    state = np.zeros(self._backbone.state_width, np.float32)
    token_ids, text_roles = self._tokenizer.encode_whole(text)
    return policy.Inputs(
      self._resize(image[None]), token_ids, text_roles, state
    )

  def encoder_roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of each token: cameras, padded prompt, any state."""
    return np.asarray(backbone.prefix_roles(self._backbone, inputs))

  def _resize(self, images: Any) -> np.ndarray:
    size = self._backbone.vision.image_size
    return base.resize_as_torch(images, size, centred=False)


class Policy(Encoder):
  """Implements `policy.Policy`. Get one from `models.load`.

  Attributes:
    processors: Its robot and its statistics.
  """

  def __init__(
    self,
    config: network.Config,
    weights: base.Weights,
    *,
    processors: lerobot_processors.Processors,
    horizon: int,
    replan_steps: int,
    text_slots: int,
    settings: Mapping[str, Any],
    **encoder_arguments: Any,
  ):
    super().__init__(config.backbone, weights, **encoder_arguments)
    self.processors, self._text_slots = processors, text_slots
    embodiment = processors.embodiment
    for name, width, most in [
      ("state", embodiment.state_width, config.backbone.state_width),
      ("action", embodiment.action_width, config.action_width),
    ]:
      if not 0 < width <= most:
        raise errors.UserError(
          f"The robot's {name} has {width} values, and the network takes 1 to "
          f"{most}. Use the checkpoint's own statistics."
        )
    encoder = self.description
    self.description = dataclasses.replace(
      encoder,
      stack=dataclasses.replace(
        encoder.stack,
        edges=encoder.stack.edges | _action_edges(config, horizon),
        cameras=embodiment.roles_by_name(),
      ),
      noise_shape=(horizon, config.action_width),
      replan_steps=replan_steps,
      settings={
        "action_horizon": horizon,
        "replan_steps": replan_steps,
        "tokenizer_max_length": text_slots,
        **settings,
        **encoder.settings,
        **processors.settings(),
      },
      acts=True,
      denoising_steps=config.steps,
      actions_after_prefix=True,
      reads_last_prefix_layer=False,
      sites=sites.ALL,
      widths={**encoder.widths, **config.expert.site_widths("action")},
      **embodiment.described(),
    )

  def prepare(
    self, instruction: str, images: Any, state: np.ndarray
  ) -> policy.Inputs:
    """Resizes, tokenizes and normalizes one observation, on the host.

    Args:
      instruction: The task's text.
      images: RGB bytes, `[cameras, height, width, 3]`, or a list of images.
      state: In the robot's units.

    Returns:
      What `encode` takes.
    """
    images = policy.check_images(images, self.description)
    state = self.processors.normalize_state(state)
    padded = np.pad(state, (0, self._backbone.state_width - len(state)))
    token_ids, text_roles = self.tokenize(instruction)
    return policy.Inputs(
      self._resize(images), token_ids, text_roles, padded.astype(np.float32)
    )

  def tokenize(self, instruction: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and roles of a prompt."""
    return self._tokenizer.encode(instruction, self._text_slots)

  def check_instruction(self, instruction: str) -> None:
    """Warns of a text that is too long. As in training, it will be cut."""
    self.tokenize(instruction)

  def roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of every token: the prefix, then the actions."""
    horizon = self.description.noise_shape[0]
    return np.append(self.encoder_roles(inputs), [Role.ACTION] * horizon)

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Turns a normalized chunk into the robot's, `[horizon, values]`."""
    return self.processors.to_robot(actions, state)


def _prefix_edges(config: backbone.Config) -> frozenset[tuple[Role, Role]]:
  seen = _TEXT | set(config.cameras)
  if config.markers.before:
    seen |= {backbone.MARKER}
  queries = seen | {Role.PROPRIO} if config.state_width else seen
  edges = set(itertools.product(queries, seen))
  edges.remove((Role.NEWLINE, Role.NEWLINE))  # One token, which sees itself.
  if config.is_causal:
    edges -= set(itertools.product(config.cameras, _TEXT))
    edges.remove((Role.INSTRUCTION, Role.NEWLINE))
  return frozenset(edges)


def _action_edges(
  config: network.Config, horizon: int
) -> set[tuple[Role, Role]]:
  keys = {query for query, _ in _prefix_edges(config.backbone)}
  if horizon > 1 and network.Kind.SELF in config.kinds:
    keys.add(Role.ACTION)
  return {(Role.ACTION, key) for key in keys}
