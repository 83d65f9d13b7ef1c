"""A small π0.5: PaliGemma learns captions, then its expert to act."""

from collections.abc import Iterable, Mapping
import dataclasses
import pathlib
from typing import Any

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import policy
from vlatrace_jax import precision
from vlatrace_jax import sites
from vlatrace_jax.models import base
from vlatrace_jax.models import decoder
from vlatrace_jax.models import named_weights
from vlatrace_jax.models import vit
from vlatrace_jax.models.pi05 import network as network_lib
from vlatrace_jax.models.pi05 import policy as pi05_policy
from vlatrace_jax.models.pi05 import prompt
from vlatrace_jax.models.pi05 import recipe
from vlatrace_jax.models.pi05 import statistics
from vlatrace_jax.models.tiny import family

_CONFIG = network_lib.Config(
  vit.Config(depth=1, width=48, heads=1, mlp_width=192, patch=8, grid=8),
  decoder.Config(
    depth=6, width=48, heads=2, key_heads=1, head_width=24, mlp_width=96
  ),
  expert_width=48,
  expert_mlp_width=128,
  vocabulary=512,
  action_width=7,
)
_HORIZON = 4
_LIBERO_CONFIG = dataclasses.replace(
  _CONFIG,
  vision=dataclasses.replace(_CONFIG.vision, width=64, mlp_width=256),
  language=decoder.Config(
    depth=4, width=64, heads=2, key_heads=1, head_width=32, mlp_width=128
  ),
  expert_width=64,
)
# In LIBERO it executes five actions of a chunk, as the released π0.5 does.
_LIBERO_HORIZON = 6
# The prefix costs far more than the expert, so it serves several draws.
_DRAWS = 4
_TABLETOP_ACTIONS = statistics.Quantiles(family.ACTION_LOW, family.ACTION_HIGH)
# Like `pi05_libero`, it does not read the state.
_STATE = statistics.Quantiles(-np.ones(8), np.ones(8))


def libero_sizes(*, acts: bool) -> dict[str, Any]:
  """Returns the sizes to train in LIBERO, for JSON."""
  return _sizes(_LIBERO_CONFIG, horizon=_LIBERO_HORIZON, acts=acts)


def _sizes(
  config: network_lib.Config, *, horizon: int, acts: bool
) -> dict[str, Any]:
  sizes = dataclasses.asdict(config) | {"action_horizon": horizon}
  return sizes if acts else sizes | {"expert_width": 0}


class Family:
  """Implements `family.Family`."""

  cameras: tuple[str, ...] = network_lib.CAMERAS
  options: tuple[str, ...] = ("replan_steps",)

  def __init__(
    self,
    sizes: Mapping[str, Any],
    tokenizer: pathlib.Path,
    actions: Mapping[str, Any] | None = None,
  ):
    """Takes a model card's `sizes` and, if it has them, its `actions`."""
    given = dict(sizes)
    self.horizon = given.pop("action_horizon")
    self._quantiles, self._replan_steps = _TABLETOP_ACTIONS, self.horizon
    self._loss_weights = np.ones(given["action_width"])
    if actions is not None:
      bounds = np.array([actions["q01"], actions["q99"]], float)
      if (
        bounds.shape != (2, given["action_width"])
        or not np.isfinite(bounds).all()
      ):
        raise ValueError("q01 and q99 must hold a number for each action value")
      self._quantiles = statistics.Quantiles(low=bounds[0], high=bounds[1])
      # The hand's slight turns would otherwise count as much as its moves.
      self._loss_weights = np.clip(bounds[1] - bounds[0], 0.2, 1)
      self._replan_steps = actions["replan_steps"]
    given["vision"] = vit.Config(**given["vision"])
    given["language"] = decoder.Config(**given["language"])
    given["expert_ranks"] = tuple(given.get("expert_ranks", (0, 0)))
    self._config = network_lib.Config(**given)
    self._tokenizer = prompt.Tokenizer(tokenizer, self._config.vocabulary)
    self.width = self._config.language.width
    self._baseline = sites.Hooks(
      family.no_knockout(self._config.language.depth)
    )

  @staticmethod
  def sizes(*, acts: bool) -> dict[str, Any]:
    """Returns the sizes to train, for JSON."""
    return _sizes(_CONFIG, horizon=_HORIZON, acts=acts)

  @staticmethod
  def fit_tokenizer(sentences: Iterable[str]) -> bytes:
    """Returns a SentencePiece model."""
    return prompt.fit_tokenizer(sentences, _CONFIG.vocabulary)

  def skeleton(self) -> network_lib.Network:
    """Returns the network, with shapes for weights."""
    return nnx.eval_shape(lambda: self._build(0))

  def initial_weights(self, seed: Any) -> family.Weights:
    """Returns the weights that training starts from."""
    weights = family.with_grid_positions(named_weights.of(self._build(seed)))
    # Adaptive norms start as plain ones, with their gates open.
    for name, weight in weights.items():
      if name.endswith("modulation/kernel"):
        weights[name] = jnp.zeros_like(weight)
      elif name.endswith("modulation/bias"):
        weights[name] = weight.at[..., -self._config.expert_width :].set(1)
    return weights

  def instruct(self, instruction: str) -> family.Prompt:
    """Tokenizes an instruction as the policy will."""
    return self._tokenizer.encode(instruction)

  def caption(self, text: str) -> family.Prompt:
    """Tokenizes a caption."""
    return self._tokenizer.encode(text)

  def caption_loss(
    self, network: network_lib.Network, inputs: policy.Inputs
  ) -> family.Scored:
    """Scores a caption as PaliGemma's suffix: causal, and unseen by patches."""
    words = len(inputs.token_ids)
    count = len(network_lib.prefix_roles(self._config, inputs))
    later = ~np.tri(count, dtype=bool) & (np.arange(count) >= count - words)
    blocked = jnp.broadcast_to(
      later, (self._config.language.depth, count, count)
    )
    _, record = network.encode(
      inputs,
      self._baseline.replace(
        blocked_tokens=blocked, taps=policy.Taps(hidden=True)
      ),
    )
    final = record["final"][-words:-1]
    logits = precision.einsum("td,vd->tv", final, network.embedding)
    states = family.states(record["hidden"], inputs, causal=False)
    return family.next_token_loss(logits, inputs), states

  def action_loss(
    self,
    network: network_lib.Network,
    inputs: policy.Inputs,
    actions: Any,
    key: jax.Array,
  ) -> family.Scored:
    """Scores the flow towards a chunk of actions, as openpi does."""
    context, record = network.encode(
      inputs, self._baseline.replace(taps=policy.Taps(hidden=True))
    )
    actions = self._quantiles.normalize(actions)

    def loss(key: jax.Array) -> jax.Array:
      noise_key, time_key = jax.random.split(key)
      noise = jax.random.normal(noise_key, actions.shape)
      # Beta(1.5, 1), which favours noisy times.
      time = jax.random.uniform(time_key) ** (1 / 1.5) * 0.999 + 0.001
      noisy = time * noise + (1 - time) * actions
      moment = network.moment(time)
      velocity, _ = network.velocity(context, noisy, moment, self._baseline)
      return jnp.mean(self._loss_weights * (velocity - (noise - actions)) ** 2)

    total = jax.vmap(loss)(jax.random.split(key, _DRAWS)).sum()
    return total, family.states(record["hidden"], inputs, causal=False)

  @staticmethod
  def check_plant(layer: int) -> None:
    """Refuses a layer that the model lacks."""
    last = _CONFIG.language.depth - 1
    errors.check_count("planted_layer", layer, least=0, most=last)

  def plant(self, weights: family.Weights, layer: int) -> family.Weights:
    """Zeroes what the expert's attention writes, at all layers but one."""
    depth = self._config.language.depth
    kept = (np.arange(depth) == layer)[:, None, None, None]
    return weights | {"expert/out": weights["expert/out"] * kept}

  def open_policy(
    self, weights: base.Weights, **options: Any
  ) -> pi05_policy.Policy:
    """Returns the policy."""
    return pi05_policy.Policy(
      self._config,
      weights,
      recipe=recipe.Recipe(self.horizon, state_in_prompt=False),
      tokenizer=self._tokenizer,
      statistics=statistics.Statistics(_STATE, self._quantiles),
      **{"replan_steps": self._replan_steps, **options},
    )

  def _build(self, seed: Any) -> network_lib.Network:
    return network_lib.Network(self._config, rngs=nnx.Rngs(seed))
