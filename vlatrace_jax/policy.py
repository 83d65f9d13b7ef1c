"""What a sweep needs from a vision-language-action model."""

from collections.abc import Mapping
import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from vlatrace_jax import knockout as knockout_lib


@dataclasses.dataclass(frozen=True)
class Description:
  """What is known of a policy before its weights are read.

  Attributes:
    family: Such as `pi05`.
    cameras: Those that it reads, in order.
    stack: The transformer that knockouts act on.
    noise_shape: The shape of the normal noise that one call takes.
    replan_steps: How many actions of a call are executed.
    settings: Every choice that alters its actions, by the flag that sets it.
      Files appear as digests.
    origins: Where its files and settings came from, for people to read.
    published_rates: A released checkpoint's success rates, by suite.
  """

  family: str
  cameras: tuple[str, ...]
  stack: knockout_lib.Stack
  noise_shape: tuple[int, ...]
  replan_steps: int
  settings: Mapping[str, Any]
  origins: Mapping[str, str]
  published_rates: Mapping[str, float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Taps:
  """A static request for what to record. Recording never changes actions.

  Attributes:
    hidden: Every token's state before the first layer and after each.
    attention: The action queries' weights, averaged over heads.
  """

  hidden: bool = False
  attention: bool = False


class Inputs(NamedTuple):
  """One observation, ready for the device.

  Attributes:
    images: RGB bytes at the model's size, `[cameras, height, width, 3]`.
    token_ids: The prompt, padded to one of a few lengths, `[text]`.
    text_roles: The role of each of those tokens, `[text]`.
  """

  images: Any
  token_ids: Any
  text_roles: Any


Record = dict[str, jax.Array]


class Policy(Protocol):
  """A model. `encode` and `decode` are pure, for one example; `vmap` them."""

  @property
  def description(self) -> Description:
    """Its static description."""

  @property
  def weights(self) -> Any:
    """Its weights on the device, read on first use."""

  @property
  def digest(self) -> str:
    """A digest of the stored weights."""

  def prepare(
    self, instruction: str, images: np.ndarray, state: np.ndarray
  ) -> Inputs:
    """Resizes and tokenizes one slot of an `env.Observation`, on the host."""

  def encode(
    self, weights: Any, inputs: Inputs, knockout: knockout_lib.Knockout
  ) -> tuple[Any, Record]:
    """Returns the context that actions are decoded from, and any taps."""

  def decode(
    self,
    weights: Any,
    context: Any,
    noise: jax.Array,
    knockout: knockout_lib.Knockout,
  ) -> tuple[jax.Array, Record]:
    """Returns a chunk of normalized actions, and any taps."""

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Turns a normalized chunk into the simulator's actions, on the host."""
