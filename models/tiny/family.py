"""What training and loading need from a family, and what families share."""

from collections.abc import Iterable, Mapping
import pathlib
from typing import Any, NamedTuple, Protocol

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy
from vlatrace_jax import tokens
from vlatrace_jax.models import base

Weights = dict[str, Any]
Prompt = tuple[np.ndarray, np.ndarray]

# The bounds of an action. The tabletop's expert never turns the hand.
ACTION_HIGH = np.array([1.0, 1, 1, 0, 0, 0, 1])
ACTION_LOW = -ACTION_HIGH


class States(NamedTuple):
  """Hidden states before the first layer and after each, for side losses.

  Attributes:
    patches: `[layers + 1, patches, width]`.
    readout: The last prompt token's, `[layers + 1, width]`.
    patches_read_text: Whether a patch can know the instruction.
  """

  patches: jax.Array
  readout: jax.Array
  patches_read_text: bool


Scored = tuple[jax.Array, States]


class Family(Protocol):
  """A network of given sizes with its tokenizer. Losses take one example."""

  cameras: tuple[str, ...]
  horizon: int
  width: int
  options: tuple[str, ...]

  def __init__(self, sizes: Mapping[str, Any], tokenizer: pathlib.Path):
    """Takes what `sizes` returned, and the file of `fit_tokenizer`."""

  @staticmethod
  def sizes(*, acts: bool) -> dict[str, Any]:
    """Returns the sizes to train, for JSON."""

  @staticmethod
  def fit_tokenizer(sentences: Iterable[str]) -> bytes:
    """Returns a SentencePiece model."""

  def skeleton(self) -> nnx.Module:
    """Returns the network, with shapes for weights."""

  def initial_weights(self, seed: int) -> Weights:
    """Returns the weights that training starts from."""

  def instruct(self, instruction: str) -> Prompt:
    """Tokenizes an instruction as the policy will."""

  def caption(self, text: str) -> Prompt:
    """Tokenizes a caption."""

  def caption_loss(self, network: Any, inputs: policy.Inputs) -> Scored:
    """Scores a caption, each token given the pictures and the earlier ones."""

  def action_loss(
    self, network: Any, inputs: policy.Inputs, actions: Any, key: jax.Array
  ) -> Scored:
    """Scores a chunk of the simulator's actions, `[horizon, 7]`."""

  @staticmethod
  def check_plant(layer: int) -> None:
    """Refuses a layer that `plant` cannot take."""

  def plant(self, weights: Weights, layer: int) -> Weights:
    """Leaves the actions one layer at which they can read anything."""

  def open_policy(self, weights: base.Weights, **options: Any) -> policy.Policy:
    """Returns the policy, given `dtype`, any of `options` and a description."""


def no_knockout(depth: int) -> knockout_lib.Knockout:
  """Returns the baseline, with one mask for all heads."""
  return knockout_lib.none(knockout_lib.Stack(depth, 1, frozenset()))


def states(hidden: jax.Array, inputs: policy.Inputs, *, causal: bool) -> States:
  """Picks states out of a prefix. In a causal one, BOS comes first."""
  words = len(inputs.token_ids)
  last = jnp.sum(inputs.text_roles != tokens.Role.PADDING) - 1
  patches = hidden[:, int(causal) : int(causal) - words]
  return States(patches, hidden[:, -words:][:, last], not causal)


def next_token_loss(logits: jax.Array, inputs: policy.Inputs) -> jax.Array:
  """Scores the predictions, `[text - 1, vocabulary]`, of all tokens but BOS."""
  losses = optax.softmax_cross_entropy_with_integer_labels(
    logits, inputs.token_ids[1:]
  )
  return losses.mean(where=inputs.text_roles[1:] != tokens.Role.PADDING)


def with_grid_positions(weights: Weights) -> Weights:
  """Starts each ViT's position table as waves along the rows and columns.

  A small random table is drowned by the table top's colour, and finding out
  where a patch is would take much of a short run.

  Args:
    weights: Random weights.

  Returns:
    The same with new position tables.
  """

  def waves(patches: int, width: int) -> jax.Array:
    grid = round(patches**0.5)
    places = np.stack(np.divmod(np.arange(patches), grid), axis=-1)
    angles = places[..., None] * np.linspace(0.15, 2.5, width // 4)
    table = np.concatenate([np.sin(angles), np.cos(angles)], axis=-1)
    return jnp.asarray(0.5 * table.reshape(1, patches, width), jnp.float32)

  return {
    name: waves(*weight.shape[1:]) if name.endswith("positions") else weight
    for name, weight in weights.items()
  }
