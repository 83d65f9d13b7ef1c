"""Policies of any size with random weights, which are never written to disk.

With `shapes_only`, weights take no memory, and serve only to compile a policy.
"""

from collections.abc import Callable
import dataclasses
import functools
import pathlib
import tempfile
from typing import Any
import zlib

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import policy
from vlatrace_jax import tokens
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.models import base
from vlatrace_jax.models import embodiment
from vlatrace_jax.models import named_weights
from vlatrace_jax.models.checkpoints import lerobot_processors
from vlatrace_jax.models.openvla import network as openvla_network
from vlatrace_jax.models.openvla import oft
from vlatrace_jax.models.openvla import policy as openvla_policy
from vlatrace_jax.models.openvla import prompt as openvla_prompt
from vlatrace_jax.models.openvla import statistics as openvla_statistics
from vlatrace_jax.models.pi05 import network as pi05_network
from vlatrace_jax.models.pi05 import policy as pi05_policy
from vlatrace_jax.models.pi05 import prompt as pi05_prompt
from vlatrace_jax.models.pi05 import recipe
from vlatrace_jax.models.pi05 import statistics as pi05_statistics
from vlatrace_jax.models.smolvla import network as smolvla_network
from vlatrace_jax.models.smolvla import policy as smolvla_policy
from vlatrace_jax.models.smolvla import prompt as smolvla_prompt
from vlatrace_jax.models.smolvla import synthetic as smolvla_synthetic
from vlatrace_jax.models.xvla import network as xvla_network
from vlatrace_jax.models.xvla import policy as xvla_policy

# Fewer weights are drawn by NumPy, whose `RandomState` never changes its
# stream. More would take minutes, and are drawn on the device.
_MOST_WEIGHTS_ON_THE_HOST = 10**7
_PIECES = 512
_ORIGINS = {"checkpoint": "random weights"}
_LARGEST_ACTION = 0.2  # So that the arm stays above the table.


def pi05(
  config: pi05_network.Config,
  dtype: str,
  *,
  horizon: int = 10,
  shapes_only: bool = False,
) -> policy.Policy:
  """Returns a π0.5 or a π0 that is run as `pi05_libero` is."""
  pieces = pi05_prompt.fit_tokenizer(catalog.all_instructions(), _PIECES)
  limits = np.full(7, _LARGEST_ACTION)
  return pi05_policy.Policy(
    config,
    _weights(
      config.build, dtype, 0.5 * config.language.width**-0.5, shapes_only
    ),
    recipe=recipe.Recipe(horizon, state_in_prompt=False),
    tokenizer=_tokenizer(pi05_prompt.Tokenizer, pieces),
    statistics=pi05_statistics.Statistics(
      pi05_statistics.Quantiles(-np.ones(8), np.ones(8)),
      pi05_statistics.Quantiles(-limits, limits),
    ),
    dtype=dtype,
    replan_steps=pi05_policy.REPLAN_STEPS,
    origins=_ORIGINS,
  )


def openvla(
  config: openvla_network.Config | oft.Config,
  dtype: str,
  pieces: bytes | None = None,
  *,
  shapes_only: bool = False,
) -> policy.Policy:
  """Returns an OpenVLA or an OFT, by default with a tokenizer for LIBERO."""
  pieces = pieces or openvla_prompt.fit_tokenizer(
    catalog.all_instructions(), _PIECES
  )
  is_oft = isinstance(config, oft.Config)
  network: Any = oft.Network if is_oft else openvla_network.Network
  bounds = {
    "action": {"q01": [-_LARGEST_ACTION] * 7, "q99": [_LARGEST_ACTION] * 7},
    "proprio": {"q01": [-1.0] * 8, "q99": [4.0] * 8},
  }
  return openvla_policy.Policy(
    config,
    _weights(
      functools.partial(network, config),
      dtype,
      0.5 * config.backbone.language.width**-0.5,
      shapes_only,
    ),
    recipe=openvla_policy.Recipe(camera_count=2 if is_oft else 1),
    tokenizer=_tokenizer(openvla_prompt.Tokenizer, pieces),
    datasets=openvla_statistics.PerDataset(
      {"random": bounds}, "random statistics", {"action": 7, "proprio": 8}
    ),
    dtype=dtype,
    origins=_ORIGINS,
  )


def xvla(
  config: xvla_network.Config,
  dtype: str,
  *,
  image_size: int,
  horizon: int,
  shapes_only: bool = False,
) -> policy.Policy:
  """Returns an X-VLA whose tokens are the characters of its prompt."""
  tokenizer: Any = _CharacterTokenizer()
  return xvla_policy.Policy(
    config,
    # With smaller matrices, its knockouts would hardly move an action.
    _weights(
      functools.partial(xvla_network.Network, config),
      dtype,
      1.2 * config.actor.width**-0.5,
      shapes_only,
    ),
    horizon=horizon,
    replan_steps=horizon,
    domain_id=0,
    tokenizer=tokenizer,
    image_size=image_size,
    dtype=dtype,
    origins=_ORIGINS,
  )


def smolvla(
  config: smolvla_network.Config, dtype: str, *, shapes_only: bool = False
) -> policy.Policy:
  """Returns a SmolVLA for LIBERO, with lerobot's default chunk and prompt."""
  robot = embodiment.Embodiment()
  backbone = dataclasses.replace(
    config.backbone, cameras=tokens.camera_roles(robot.cameras)
  )
  config = dataclasses.replace(config, backbone=backbone)
  pieces = smolvla_synthetic.fit_tokenizer(catalog.all_instructions(), _PIECES)
  return smolvla_policy.Policy(
    config,
    _weights(
      functools.partial(smolvla_network.Network, config),
      dtype,
      0.5 * backbone.language.width**-0.5,
      shapes_only,
    ),
    processors=lerobot_processors.Processors(
      embodiment=robot, state=None, actions=None, file=None
    ),
    horizon=50,
    replan_steps=10,
    text_slots=48,
    settings={},
    tokenizer=_tokenizer(smolvla_prompt.Tokenizer, pieces),
    dtype=dtype,
    origins=_ORIGINS,
  )


class _CharacterTokenizer:
  """Stands in for BART's, whose library changes between versions."""

  digest = "characters"

  def encode(self, instruction: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and roles of an ASCII prompt, padded to 50 tokens."""
    start, pad, end, space = 0, 1, 2, 224
    # `!` is the first token after the four special ones.
    ids = [
      space if character == " " else 4 + ord(character) - ord("!")
      for character in instruction
    ]
    role, spare = tokens.Role, 50 - len(ids) - 2
    roles = [role.BOS, *[role.INSTRUCTION] * len(ids), role.NEWLINE]
    return (
      np.array([start, *ids, end, *[pad] * spare], np.int32),
      np.array(roles + [role.PADDING] * spare, np.int32),
    )


def _tokenizer(read: Callable[[pathlib.Path, int], Any], content: bytes) -> Any:
  with tempfile.TemporaryDirectory() as folder:
    file = pathlib.Path(folder, "tokenizer")
    file.write_bytes(content)
    return read(file, _PIECES)


def _weights(
  build: Callable[..., nnx.Module],
  dtype: str,
  matrix_deviation: float,
  shapes_only: bool,
) -> base.Weights:
  """Returns weights that depend only on their names and shapes."""

  def draw_all() -> tuple[Any, str]:
    skeleton = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    blanks = named_weights.of(skeleton)
    shards = named_weights.shards(skeleton, dtype)
    count = sum(blank.size for blank in blanks.values())
    weights: dict[str, Any] = {}
    for name, blank in blanks.items():
      seed = zlib.crc32(name.encode())
      mean = 1.0 if name.endswith(("scale", "gain")) else 0.0
      is_vector = name.endswith(("scale", "gain", "bias"))
      deviation = 0.1 if is_vector else matrix_deviation
      held_as = jnp.dtype(named_weights.dtype_of(name, dtype))
      if shapes_only:
        zeros = np.broadcast_to(np.zeros((), held_as), blank.shape)
        weights[name] = named_weights.arrange(name, zeros)
      elif count <= _MOST_WEIGHTS_ON_THE_HOST:
        drawn = np.random.RandomState(seed).normal(mean, deviation, blank.shape)
        weights[name] = named_weights.hold(name, drawn.astype(held_as), shards)
      else:
        on_device = _draw_on_device(
          np.uint32(seed), mean, deviation, blank.shape, held_as
        )
        weights[name] = named_weights.hold(name, on_device, shards)
    return named_weights.fill(skeleton, weights), "random"

  return base.Weights(draw_all)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _draw_on_device(
  seed: jax.Array, mean: float, deviation: float, shape: Any, dtype: Any
) -> jax.Array:
  def draw(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return (mean + deviation * jax.random.normal(key, shape)).astype(dtype)

  key = jax.random.key(seed)
  if len(shape) < 3:
    return draw(key, shape)
  # A layer at a time: a whole stack in float32 would not fit beside the rest.
  keys = jax.random.split(key, shape[0])
  return jax.lax.map(lambda key: draw(key, shape[1:]), keys)
