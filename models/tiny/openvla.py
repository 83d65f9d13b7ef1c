"""A small OpenVLA: Prismatic learns captions, then to spell actions."""

from collections.abc import Iterable, Mapping
import dataclasses
import pathlib
from typing import Any, NoReturn

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from vlatrace_jax import errors
from vlatrace_jax import policy
from vlatrace_jax import sites
from vlatrace_jax.models import base
from vlatrace_jax.models import decoder
from vlatrace_jax.models import named_weights
from vlatrace_jax.models import vit
from vlatrace_jax.models.openvla import backbone
from vlatrace_jax.models.openvla import network as network_lib
from vlatrace_jax.models.openvla import policy as openvla_policy
from vlatrace_jax.models.openvla import prompt
from vlatrace_jax.models.openvla import statistics
from vlatrace_jax.models.tiny import family

_WORDS, _BIN_EDGES = 512, 256
_TOWER = vit.Config(
  depth=1,
  width=24,
  heads=1,
  mlp_width=64,
  patch=8,
  grid=8,
  activation="exact_gelu",
  final_norm=False,
)
_BACKBONE = backbone.Config(
  dino=dataclasses.replace(_TOWER, extra_tokens=5, layer_scale=True),
  siglip=_TOWER,
  language=decoder.Config(6, 48, 2, 2, 24, 128, activation="silu"),
  vocabulary=_WORDS + _BIN_EDGES,
)
_CONFIG = network_lib.Config(_BACKBONE, _BACKBONE.vocabulary, _BIN_EDGES)
_BOUNDS = {
  "q01": family.ACTION_LOW,
  "q99": family.ACTION_HIGH,
  "mask": np.arange(7) < 6,
}
_STATISTICS = statistics.PerDataset(
  {"tabletop": {"action": _BOUNDS}}, "openvla-tiny", {"action": 7}
)
# A target is spread over about this many bins on each side. A model without
# pretraining would otherwise have to find out that bins have an order.
_BLUR = 10.0


class Family:
  """Implements `family.Family`."""

  cameras: tuple[str, ...] = ("main",)
  horizon = 1
  options: tuple[str, ...] = ("readout",)

  def __init__(self, sizes: Mapping[str, Any], tokenizer: pathlib.Path):
    given = dict(sizes["backbone"])
    for tower in ("dino", "siglip"):
      given[tower] = vit.Config(**given[tower])
    for name in ("pixel_means", "pixel_deviations"):
      given[name] = tuple(map(tuple, given[name]))
    given["language"] = decoder.Config(**given["language"])
    self._config = network_lib.Config(
      backbone.Config(**given), sizes["pieces"], sizes["bin_edges"]
    )
    self._acts = sizes["acts"]
    self._tokenizer = prompt.Tokenizer(tokenizer, given["vocabulary"])
    self.width = given["language"].width
    self._baseline = sites.Hooks(family.no_knockout(given["language"].depth))

  @staticmethod
  def sizes(*, acts: bool) -> dict[str, Any]:
    """Returns the sizes to train, for JSON."""
    return dataclasses.asdict(_CONFIG) | {"acts": acts}

  @staticmethod
  def fit_tokenizer(sentences: Iterable[str]) -> bytes:
    """Returns a SentencePiece model. Action tokens come after its pieces."""
    return prompt.fit_tokenizer(sentences, _WORDS)

  def skeleton(self) -> network_lib.Network:
    """Returns the network, with shapes for weights."""
    return nnx.eval_shape(lambda: self._build(0))

  def initial_weights(self, seed: Any) -> family.Weights:
    """Returns the weights that training starts from."""
    return family.with_grid_positions(named_weights.of(self._build(seed)))

  def instruct(self, instruction: str) -> family.Prompt:
    """Tokenizes an instruction as the policy will."""
    return self._tokenizer.encode(instruction)

  def caption(self, text: str) -> family.Prompt:
    """Tokenizes a caption."""
    return self._tokenizer.encode_plain(text)

  def caption_loss(
    self, network: network_lib.Network, inputs: policy.Inputs
  ) -> family.Scored:
    """Scores a caption. The last patch predicts its first word."""
    _, record = network.encode(
      inputs, self._baseline.replace(taps=policy.Taps(hidden=True))
    )
    final = record["final"][-len(inputs.token_ids) : -1]
    states = family.states(record["hidden"], inputs, causal=True)
    return family.next_token_loss(network.logits(final), inputs), states

  def action_loss(
    self,
    network: network_lib.Network,
    inputs: policy.Inputs,
    actions: Any,
    key: jax.Array,
  ) -> family.Scored:
    """Scores an action's tokens, each given the true earlier ones."""
    values = actions[0].at[-1].set(actions[0, -1] < 0)  # 1 is open.
    ids = network_lib.to_ids(self._config, values)
    context, record = network.encode(
      inputs, self._baseline.replace(taps=policy.Taps(hidden=True))
    )
    # It is fed slightly wrong tokens, as its own will be.
    slips = _BLUR * jax.random.normal(key, ids.shape)
    first, last = network_lib.to_ids(self._config, jnp.array([1, -1]))
    fed = jnp.clip(ids + slips.round().astype(ids.dtype), first, last)
    states, _ = network.follow(context, fed, self._baseline)
    tokens = jnp.arange(self._config.backbone.vocabulary)
    targets = jax.nn.softmax(-0.5 * ((tokens - ids[:, None]) / _BLUR) ** 2)
    logits = network.logits(states)
    loss = optax.kl_divergence(jax.nn.log_softmax(logits), targets).mean()
    return loss, family.states(record["hidden"], inputs, causal=True)

  @staticmethod
  def check_plant(layer: int) -> NoReturn:
    """Refuses any layer: actions share every weight with the prompt."""
    raise errors.UserError(
      "--planted_layer needs an action expert; use --family=pi05."
    )

  def plant(self, weights: family.Weights, layer: int) -> NoReturn:
    """Refuses, as `check_plant` does."""
    self.check_plant(layer)

  def open_policy(
    self, weights: base.Weights, **options: Any
  ) -> openvla_policy.Policy:
    """Returns the policy, which takes pictures as the tabletop draws them."""
    readout = options.pop("readout", "text")
    return openvla_policy.Policy(
      self._config,
      weights,
      recipe=openvla_policy.Recipe(
        readout, through_jpeg=False, center_crop=False
      ),
      tokenizer=self._tokenizer,
      datasets=_STATISTICS,
      acts=self._acts,
      **options,
    )

  def _build(self, seed: Any) -> network_lib.Network:
    return network_lib.Network(self._config, rngs=nnx.Rngs(seed))
