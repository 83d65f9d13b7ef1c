"""SmolVLM2: a vision tower, a connector and Llama's layers.

The sequence is each camera's tokens, the padded prompt and, in SmolVLA, one
token for the state. lerobot also carries masked images for `empty_cameras`.
They are neither attended to nor counted in positions, so they are left out.
"""

import dataclasses
from typing import NamedTuple

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import decoder
from vlatrace_jax.models import layers
from vlatrace_jax.models import transformer
from vlatrace_jax.models import vit

Role = tokens.Role

# SmolVLA's markers are the same whatever the task, like a soft prompt.
MARKER = Role.SOFT_PROMPT


@dataclasses.dataclass(frozen=True)
class Markers:
  """The tokens that lerobot's `add_image_special_tokens` puts around images.

  Attributes:
    before: The ids that come before each image.
    after: Those that follow it.
    empty_cameras: How many masked images follow. Their markers are not masked.
  """

  before: tuple[int, ...] = ()
  after: tuple[int, ...] = ()
  empty_cameras: int = 0

  @property
  def of_empty_cameras(self) -> tuple[int, ...]:
    """The ids between the last image's markers and the prompt."""
    return (*self.before, *self.after) * self.empty_cameras


@dataclasses.dataclass(frozen=True)
class Config:
  """Sizes, and how the layers are run.

  Attributes:
    vision: The tower.
    stored_grid: The side of the tower's stored table of positions.
    shuffle: Patches on the side of the square that makes one token.
    language: The layers that are run.
    vocabulary: Rows of the embedding.
    is_causal: True for SmolVLM2 itself. SmolVLA lets images and text read one
      another both ways, and multiplies their embeddings by the width's root.
    state_width: The padded state's, or 0 if there is no token for the state.
    cameras: The role of each camera, in the order of their tokens.
    markers: Tokens around each image.
  """

  vision: vit.Config
  stored_grid: int
  shuffle: int
  language: decoder.Config
  vocabulary: int
  is_causal: bool = False
  state_width: int = 0
  cameras: tuple[Role, ...] = (Role.MAIN_IMAGE,)
  markers: Markers = Markers()

  @property
  def grid(self) -> int:
    """Tokens on an image's side."""
    return self.vision.grid // self.shuffle


class Context(NamedTuple):
  """The prefix, as the action expert sees it.

  Attributes:
    cache: Each layer's keys and values.
    roles: `[tokens]`.
  """

  cache: decoder.Cache
  roles: jax.Array


class Backbone(nnx.Module):
  """The weights, and the forward pass for one example."""

  def __init__(self, config: Config, *, rngs: nnx.Rngs):
    self.config = config
    width = config.language.width
    joined = config.vision.width * config.shuffle**2
    self.vision = vit.Vit(config.vision, rngs=rngs)
    self.connector = layers.normal(rngs, (joined, width), joined)
    self.embedding = layers.normal(rngs, (config.vocabulary, width), width)
    self.language = decoder.Blocks(config.language, adaptive=False, rngs=rngs)
    self.language_norm = decoder.Norm(width, epsilon=config.language.epsilon)
    if config.state_width:
      self.state_in = layers.Dense((config.state_width,), (width,), rngs=rngs)

  def encode(
    self, inputs: policy.Inputs, hooks: sites.Hooks
  ) -> tuple[Context, policy.Record]:
    """Runs the prefix. See `Policy.encode`."""
    roles = prefix_roles(self.config, inputs)
    real = roles != Role.PADDING
    edges = real[:, None] & real
    if self.config.is_causal:
      edges = jnp.tril(edges)
    else:  # Images and text do not read the state.
      is_state = roles == Role.PROPRIO
      edges &= is_state[:, None] | ~is_state
    prompt_end = len(roles) - bool(self.config.state_width)
    prefix = transformer.Tokens(
      roles=roles,
      edges=edges,
      stacks={"prefix": transformer.EVERY_TOKEN},
      prompt_queries=slice(prompt_end - len(inputs.token_ids), prompt_end),
    )
    last, cache, record = transformer.run(
      self.language,
      self._embed(inputs),
      prefix,
      hooks,
      positions=jnp.cumsum(real) - 1,
    )
    if hooks.taps.hidden:
      record["final"] = self.language_norm(last)[0]
    return Context(cache, roles), record

  def _embed(self, inputs: policy.Inputs) -> jax.Array:
    """Returns the first layer's input, `[tokens, width]`."""
    config, markers = self.config, self.config.markers
    scale = 1.0 if config.is_causal else config.language.width**0.5
    # lerobot scales neither the markers nor the state.
    parts = []
    for image in jax.vmap(self._embed_image)(inputs.images):
      parts += [self._look_up(markers.before), scale * image]
      parts += [self._look_up(markers.after)]
    parts.append(self._look_up(markers.of_empty_cameras))
    parts.append(scale * self._look_up(inputs.token_ids))
    if config.state_width:
      parts.append(self.state_in(inputs.state)[None])
    return jnp.concat(parts)

  def _embed_image(self, image: jax.Array) -> jax.Array:
    """Maps RGB from 0 to 255 to a token for each square, row by row."""
    patches = self.vision(image.astype(jnp.float32) / 255 * 2 - 1)
    grid, shuffle = self.config.grid, self.config.shuffle
    squares = patches.reshape(grid, shuffle, grid, shuffle, -1).swapaxes(1, 2)
    joined = squares.reshape(grid**2, -1)
    return precision.einsum("tj,jd->td", joined, self.connector)

  def _look_up(self, token_ids: jax.Array | tuple[int, ...]) -> jax.Array:
    rows = self.embedding[...][jnp.asarray(token_ids, jnp.int32)]
    return precision.read(rows).astype(jnp.float32)


def prefix_roles(config: Config, inputs: policy.Inputs) -> jax.Array:
  """Returns the role of every token before the actions."""
  markers, before_prompt = config.markers, []
  for camera in config.cameras[: len(inputs.images)]:
    before_prompt += [MARKER] * len(markers.before) + [camera] * config.grid**2
    before_prompt += [MARKER] * len(markers.after)
  before_prompt += [MARKER] * len(markers.of_empty_cameras)
  state = np.full(int(config.state_width > 0), Role.PROPRIO, np.int32)
  return jnp.concat(
    [np.array(before_prompt, np.int32), inputs.text_roles, state]
  )
