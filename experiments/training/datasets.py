"""What training needs from an environment, and what environments share."""

from collections.abc import Callable, Mapping, Sequence
import pathlib
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import pandas

from vlatrace_jax import policy
from vlatrace_jax import tokens
from vlatrace_jax.models import layers
from vlatrace_jax.models.tiny import family as family_lib

# Stored in unfinished runs, before the name of each auxiliary head.
_HEAD_PREFIX = "hints/"


class Example(NamedTuple):
  """One example, on the device.

  Attributes:
    inputs: What the network reads.
    actions: The chunk to learn, or None if the prompt is a caption.
    aux_loss: Scores the hidden states, given the auxiliary heads' weights.
  """

  inputs: policy.Inputs
  actions: jax.Array | None
  aux_loss: Callable[[family_lib.Weights, family_lib.States], jax.Array]


class Prompts(NamedTuple):
  """The examples' prompts, each distinct one stored once.

  Attributes:
    rows: Each example's row of the other two.
    token_ids: `[prompts, text]`.
    text_roles: `[prompts, text]`.
  """

  rows: Any
  token_ids: Any
  text_roles: Any

  def inputs(self, example: jax.Array, images: jax.Array) -> policy.Inputs:
    """Joins an example's prompt to its images."""
    row = self.rows[example]
    return policy.Inputs(images, self.token_ids[row], self.text_roles[row])


class Dataset(Protocol):
  """A stage's examples, as a pytree of arrays."""

  @property
  def prompts(self) -> Prompts:
    """Each example's prompt."""

  @property
  def head_sizes(self) -> Mapping[str, int]:
    """The number of outputs of each auxiliary head."""

  def example(self, row: jax.Array, cameras: tuple[str, ...]) -> Example:
    """Returns one example, inside `jit`."""


class StageData(NamedTuple):
  """All that an environment decides about a stage.

  Attributes:
    family: The network and its tokenizer.
    dataset: What it learns from.
    card: Its model card's `sizes`, `suites` and whatever else loading needs.
  """

  family: family_lib.Family
  dataset: Dataset
  card: dict[str, Any]


class Environment(Protocol):
  """Where a run's examples come from.

  Attributes:
    records_ahead: Whether a stage can be loaded before the last has finished.
  """

  records_ahead: bool

  def sentences(self) -> list[str]:
    """Returns what a tokenizer should hold whole words for."""

  def load(self, stage: str, source: pathlib.Path | None) -> StageData:
    """Records a stage's examples. `source` is the checkpoint it starts from."""


def tokenize(
  texts: Sequence[str], encode: Callable[[str], family_lib.Prompt]
) -> Prompts:
  """Tokenizes each distinct text, and pads all to the longest."""
  rows, distinct = pandas.factorize(np.asarray(texts, object))
  prompts = [np.stack(encode(text)) for text in distinct]
  longest = max((roles != tokens.Role.PADDING).sum() for _, roles in prompts)
  table = np.zeros((2, len(prompts), longest), np.int32)  # Zero is padding.
  for row, prompt in enumerate(prompts):
    table[:, row, : prompt.shape[1]] = prompt[:, :longest]
  return Prompts(rows.astype(np.int32), token_ids=table[0], text_roles=table[1])


def initial_heads(sizes: Mapping[str, int], width: int) -> family_lib.Weights:
  """Returns linear heads at zero, with their biases as the last row."""
  return {
    _HEAD_PREFIX + name: np.zeros((width + 1, size), np.float32)
    for name, size in sizes.items()
  }


def read_head(
  weights: family_lib.Weights, name: str, hidden: jax.Array
) -> jax.Array:
  """Applies an auxiliary head to hidden states, `[..., width]`."""
  head = weights[_HEAD_PREFIX + name]
  return layers.rms_normalize(hidden) @ head[:-1] + head[-1]
