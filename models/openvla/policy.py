"""OpenVLA as a policy: its network between its input and output pipelines."""

from collections.abc import Callable
import functools
from typing import Any

import jax
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy
from vlatrace_jax import tokens
from vlatrace_jax.models import decoder
from vlatrace_jax.models.openvla import backbone
from vlatrace_jax.models.openvla import network
from vlatrace_jax.models.openvla import pictures
from vlatrace_jax.models.openvla import prompt
from vlatrace_jax.models.openvla import statistics

Role = tokens.Role

READOUTS = ("text", "action")
_NO_TAPS = policy.Taps()


class Policy:
  """Implements `policy.DirectPolicy`. Get one from `models.load`."""

  def __init__(
    self,
    config: network.Config,
    read_weights: Callable[[], tuple[network.Network, str]],
    *,
    tokenizer: prompt.Tokenizer,
    bounds: statistics.Bounds,
    dtype: str,
    readout: str,
    pipeline: str,
    **described: Any,
  ):
    """Puts the parts together.

    Args:
      config: Sizes.
      read_weights: Returns the network and the stored weights' digest.
      tokenizer: Llama's.
      bounds: Of the actions.
      dtype: The weights' precision.
      readout: Whether the last prompt token is `text` alone, or is an `action`
        query too.
      pipeline: What is done to a picture: `jpeg+crop`, `jpeg` or `none`.
      **described: More fields of the description.
    """
    if readout not in READOUTS:
      raise errors.unknown("--readout", readout, READOUTS)
    self._config = config
    self._read_weights = functools.cache(read_weights)
    self._tokenizer = tokenizer
    self._bounds = bounds
    self._pipeline = pipeline
    self._size = config.backbone.dino.image_size
    self.description = policy.Description(
      family="openvla",
      cameras=("main",),
      stack=_stack(config.backbone.language, readout),
      noise_shape=(0,),
      replan_steps=1,
      settings={
        "readout": readout,
        "center_crop": pipeline == "jpeg+crop",
        "dtype": dtype,
        "tokenizer": tokenizer.digest,
        "norm_stats": bounds.digest(),
      },
      direct_image_size=self._size if pipeline == "none" else None,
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

  def tokenize(self, instruction: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns a prompt's ids and roles."""
    return self._tokenizer.encode(instruction)

  def prepare(
    self, instruction: str, images: np.ndarray, state: np.ndarray
  ) -> policy.Inputs:
    """Resizes and tokenizes one observation, on the host.

    Args:
      instruction: The task's text.
      images: The main picture as `Env.observe` turns it, RGB bytes
        `[1, height, width, 3]`.
      state: Unused; OpenVLA has no proprioception.

    Returns:
      What `encode` takes.
    """
    (image,) = policy.check_images(images, self.description)
    if self._pipeline == "none":
      image = pictures.resize(image, self._size)
    else:
      cropped = self._pipeline == "jpeg+crop"
      image = pictures.prepare(image, self._size, center_crop=cropped)
    return policy.Inputs(image[None], *self.tokenize(instruction))

  def roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the role of every token: BOS, image, padded prompt, actions."""
    prefix = backbone.prefix_roles(self._config.backbone, inputs)
    return np.append(prefix, [Role.ACTION] * (network.ACTION_WIDTH - 1))

  def encode(
    self,
    weights: network.Network,
    inputs: policy.Inputs,
    knockout: knockout_lib.Knockout,
    *,
    blocked_tokens: Any = None,
    taps: policy.Taps = _NO_TAPS,
  ) -> tuple[network.Context, policy.Record]:
    """Runs the prefill. The arguments and taps are those of π0.5's `encode`."""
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
    """Decodes one action greedily.

    Args:
      weights: `self.weights`.
      context: What `encode` returned.
      noise: Unused.
      knockout: As for `encode`.
      blocked_tokens: As for `encode`.
      taps: What to record.

    Returns:
      The normalized action, `[1, 7]`, and the taps. `attention` is that of the
      seven tokens that values are read from, `[layers, 7, tokens]`. With
      `taps.hidden` come the six fed tokens' states, `token_ids` and `logits`.
    """
    return weights.decode(context, knockout, blocked_tokens, taps)

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Turns a normalized action into the simulator's, `[1, 7]`."""
    return self.to_env_on_device(np.asarray(actions, float))

  def to_env_on_device(self, actions: Any) -> Any:
    """Does what `to_env` does, inside `jit`."""
    return statistics.to_simulator(self._bounds.unnormalize(actions))


def _stack(language: decoder.Config, readout: str) -> knockout_lib.Stack:
  order = [
    *(Role.BOS, Role.MAIN_IMAGE, Role.TEMPLATE, Role.INSTRUCTION),
    *(Role.TEMPLATE, Role.NEWLINE, Role.ACTION),
  ]
  edges = {
    (role, key) for i, role in enumerate(order) for key in order[: i + 1]
  }
  edges -= {(Role.BOS, Role.BOS), (Role.NEWLINE, Role.NEWLINE)}
  queries = (
    {Role.ACTION, Role.NEWLINE} if readout == "action" else {Role.ACTION}
  )
  return knockout_lib.Stack(
    language.depth,
    language.heads,
    frozenset(edges),
    prefill="prefill_no_image",
    action_queries=frozenset(queries),
  )
