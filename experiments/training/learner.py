"""The compiled training steps of one stage."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from vlatrace_jax import precision
from vlatrace_jax.experiments.training import datasets
from vlatrace_jax.models import named_weights
from vlatrace_jax.models.tiny import family as family_lib

_PEAK_RATE = 4e-3
_WEIGHT_DECAY = 0.03
# The input and output axes of the large matrices, by the end of their
# names. Muon orthogonalizes their updates; Adam takes all other weights.
_MATRICES = {
  "patches/kernel": ((0, 1, 2), 3),
  **{
    f"projector{part}/kernel": (0, 1) for part in ("", "_in", "_middle", "_out")
  },
  "/query": (2, (1, 3)),
  "/key_value": (3, (2, 4)),
  "/out": ((1, 2), 3),
  "/gate_up": (2, 3),
  "/down": (1, 2),
  "/query/kernel": (1, (2, 3)),
  "/key/kernel": (1, (2, 3)),
  "/value/kernel": (1, (2, 3)),
  "/out/kernel": ((1, 2), 3),
  "/up/kernel": (1, 2),
  "/down/kernel": (1, 2),
}


class State(NamedTuple):
  """All that a resumed run needs, besides its step."""

  weights: family_lib.Weights
  optimizer: Any


class Learner:
  """Trains. A step's batch and noise depend on the key and its number alone."""

  def __init__(
    self,
    family: family_lib.Family,
    *,
    head_sizes: Mapping[str, int],
    steps: int,
    batch_size: int,
    key: jax.Array,
    planted_layer: int | None,
  ):
    self._family, self._skeleton = family, family.skeleton()
    self._batch_size, self._key = batch_size, key
    self._planted_layer = planted_layer
    self._dtype = precision.choose(None)
    self._heads = datasets.initial_heads(head_sizes, family.width)
    everything = named_weights.of(self._skeleton) | self._heads
    self._optimizer = _optimizer(everything, steps)
    self.run = jax.jit(self._run, donate_argnums=0)

  def start(self, weights: family_lib.Weights) -> State:
    """Returns the state before the first step."""
    weights = weights | self._heads
    return jax.jit(lambda tree: State(tree, self._optimizer.init(tree)))(
      weights
    )

  def of_network(self, weights: family_lib.Weights) -> family_lib.Weights:
    """Returns the weights that the network uses, as it uses them."""
    weights = {
      name: weights[name] for name in weights if name not in self._heads
    }
    if self._planted_layer is None:
      return weights
    return self._family.plant(weights, self._planted_layer)

  def _run(
    self, state: State, dataset: datasets.Dataset, first: int, end: int
  ) -> tuple[State, jax.Array]:
    """Takes the steps from `first` up to `end`, and returns their mean loss."""

    def step(number: jax.Array, carry: Any) -> tuple[State, jax.Array]:
      (weights, optimizer), total = carry
      key = jax.random.fold_in(self._key, number)
      gradient, loss = jax.grad(self._loss, has_aux=True)(weights, dataset, key)
      updates, optimizer = self._optimizer.update(gradient, optimizer, weights)
      weights = optax.apply_updates(weights, updates)
      return State(weights, optimizer), total + loss

    state, total = jax.lax.fori_loop(first, end, step, (state, jnp.zeros(())))
    return state, total / (end - first)

  def _loss(
    self, weights: family_lib.Weights, dataset: datasets.Dataset, key: jax.Array
  ) -> tuple[jax.Array, jax.Array]:
    """Returns the loss with the auxiliary losses, and without."""
    family = self._family
    rounded = {
      name: weight.astype(named_weights.dtype_of(name, self._dtype))
      for name, weight in self.of_network(weights).items()
    }
    network = named_weights.fill(self._skeleton, rounded)

    def score(key: jax.Array) -> jax.Array:
      row_key, noise_key = jax.random.split(key)
      row = jax.random.randint(row_key, (), 0, len(dataset.prompts.rows))
      inputs, actions, aux_loss = dataset.example(row, family.cameras)
      if actions is None:
        loss, states = family.caption_loss(network, inputs)
      else:
        loss, states = family.action_loss(network, inputs, actions, noise_key)
      return jnp.stack([loss, aux_loss(weights, states)])

    keys = jax.random.split(key, self._batch_size)
    main, auxiliary = jax.vmap(score)(keys).mean(axis=0)
    return main + auxiliary, main


def _optimizer(
  weights: family_lib.Weights, steps: int
) -> optax.GradientTransformation:
  def axes(name: str) -> optax.contrib.MuonDimensionNumbers | None:
    ending = next(filter(name.endswith, _MATRICES), None)
    if ending is None:
      return None
    return optax.contrib.MuonDimensionNumbers(*_MATRICES[ending])

  def rate(step: Any) -> jax.Array:
    """Rises over 3% of the steps, and falls to nothing over the last 70%."""
    rising, falling = (step + 1) / (0.03 * steps), (1 - step / steps) / 0.7
    return _PEAK_RATE * jnp.minimum(jnp.minimum(rising, falling), 1)

  return optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.contrib.muon(
      rate,
      weight_decay=_WEIGHT_DECAY,
      adam_b2=0.98,
      consistent_rms=0.2,
      muon_weight_dimension_numbers={name: axes(name) for name in weights},
    ),
  )
