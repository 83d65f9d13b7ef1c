"""CKA between pooled views, each value with its interval and its floors."""

from collections.abc import Iterator, Mapping, Sequence
import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import errors
from vlatrace_jax.cka import features
from vlatrace_jax.cka import grams
from vlatrace_jax.cka import resampling
from vlatrace_jax.probes.representations import banks

DRAWS = 200
# A table's columns for the paper's estimator, and for the debiased one.
ESTIMATORS = {False: "cka", True: "debiased"}

_FLOOR_QUANTILE = 0.95

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class View:
  """One view of one checkpoint, reduced to what CKA needs.

  Attributes:
    layers: Their numbers.
    held: Each layer's Gram matrix, or its centred states if there are too many
      samples for that. It is zero where the states are constant.
    is_features: Whether it holds the states.
    width: The states'.
  """

  layers: Sequence[int]
  held: jax.Array
  is_features: bool
  width: int

  @classmethod
  def all_of(cls, bank: banks.Bank) -> dict[str, "View"]:
    """Reduces each of a bank's views."""
    views = {}
    for name, states in bank.views.items():
      is_features = features.suit(*states.shape)
      reduce = _centred if is_features else _products
      held = reduce(_over_devices(states))[: len(states)]
      views[name] = cls(bank.layers, held, is_features, states.shape[-1])
    return views

  @property
  def constant_layers(self) -> list[int]:
    """The layers at which all samples have the same state."""
    varies = np.asarray(self.held.any(axis=(1, 2)))
    return np.array(self.layers)[~varies].tolist()

  def held_as(self, form: resampling.Form) -> jax.Array:
    """Returns `held`, as Gram matrices if the other view has only those."""
    if self.is_features and not form.is_features:
      return grams.linear(self.held)
    return self.held


class Comparer:
  """Compares views of the same samples."""

  def __init__(self, groups: Sequence[str], seed: int):
    self._groups, self._count = groups, len(set(groups))
    self._key = jax.random.key(seed)
    self._noise = functools.cache(self._noise_floor)

  def by_layer(self, first: View, second: View) -> Iterator[Row]:
    """Yields a row for each layer that both views have."""
    layers, columns = self._matched(first, second, mean=False)
    for index, layer in enumerate(layers):
      yield {"layer": layer} | _row(columns, index)

  def over_layers(self, first: View, second: View) -> Row:
    """Returns the mean over the layers that both views have."""
    layers, columns = self._matched(first, second, mean=True)
    return {"layers": len(layers)} | _row(columns, 0)

  def all_pairs(self, first: View, second: View) -> Iterator[Row]:
    """Yields a row for each layer of one view with each of the other."""
    columns: dict[str, np.ndarray] = {}
    for debiased, name in ESTIMATORS.items():
      form = _form(first, second, debiased)
      x, y = (_unit(form, view.held_as(form)) for view in (first, second))
      value = grams.bounded(_all_pairs(form, x, y), debiased)
      draws = self._draws(x, y, form, all_pairs=True)
      floor = np.broadcast_to(
        np.quantile(draws, _FLOOR_QUANTILE, axis=0), value.shape
      )
      columns |= {name: np.ravel(value), f"{name}_floor": floor.ravel()}
    pairs = itertools.product(first.layers, second.layers)
    for index, (first_layer, second_layer) in enumerate(pairs):
      layers = {"first_layer": first_layer, "second_layer": second_layer}
      yield layers | _row(columns, index)

  def _matched(
    self, first: View, second: View, *, mean: bool
  ) -> tuple[list[int], Mapping[str, np.ndarray]]:
    layers = sorted(set(first.layers) & set(second.layers))
    if not layers:
      raise errors.UserError("Two of the banks have no layer in common.")

    def reduced(values: Any) -> Any:
      values = np.asarray(values)[..., : len(layers)]
      return values.mean(axis=-1, keepdims=True) if mean else values

    def unit_of(view: View, form: resampling.Form) -> jax.Array:
      shared = view.held_as(form)[np.searchsorted(view.layers, layers)]
      return _unit(form, _over_devices(shared))

    columns: dict[str, Any] = {}
    for debiased, name in ESTIMATORS.items():
      form = _form(first, second, debiased)
      x, y = (unit_of(view, form) for view in (first, second))
      value = reduced(grams.bounded(form.inner(x, y), debiased))
      ends: Any = (np.nan, np.nan)
      if self._count >= resampling.FEWEST_FOR_AN_INTERVAL:
        others = resampling.left_out(x, y, self._groups, form=form)
        ends = resampling.jackknife(value, reduced(others), debiased=debiased)
      draws = reduced(self._draws(x, y, form, all_pairs=False))
      columns |= {
        name: value,
        f"{name}_low": ends[0],
        f"{name}_high": ends[1],
        f"{name}_floor": np.quantile(draws, _FLOOR_QUANTILE, axis=0),
        f"{name}_noise": self._noise(first.width, second.width, debiased),
      }
    return layers, {
      name: np.broadcast_to(column, value.shape)
      for name, column in columns.items()
    }

  def _draws(
    self,
    first: jax.Array,
    second: jax.Array,
    form: resampling.Form,
    *,
    all_pairs: bool,
  ) -> Any:
    if self._count < resampling.FEWEST_FOR_A_FLOOR:
      return np.full((1, 1), np.nan)
    return resampling.permuted(
      self._key,
      first,
      second,
      self._groups,
      form=form,
      draws=DRAWS,
      all_pairs=all_pairs,
    )

  def _noise_floor(self, first: int, second: int, debiased: bool) -> float:
    x, y = (
      np.empty((len(self._groups), width), np.float32)
      for width in (first, second)
    )
    draws = resampling.random_floor(self._key, x, y, debiased=debiased)
    return float(draws.mean())


def _form(first: View, second: View, debiased: bool) -> resampling.Form:
  return resampling.Form(first.is_features and second.is_features, debiased)


def _row(columns: Mapping[str, np.ndarray], index: int) -> Row:
  return {name: column[index] for name, column in columns.items()}


def _over_devices(layers: Any) -> jax.Array:
  """Gives each device a block of layers. The last layer fills them up."""
  rows = np.arange(devices.whole_blocks(len(layers)))
  if len(rows) > len(layers):
    layers = layers[np.minimum(rows, len(layers) - 1)]
  return devices.split_rows(layers)


_unit = jax.jit(resampling.Form.unit, static_argnums=0)
_all_pairs = jax.jit(resampling.Form.all_pairs, static_argnums=0)


@jax.jit
@devices.over_rows
def _products(states: jax.Array) -> jax.Array:
  return jax.lax.map(lambda x: grams.linear(_centre_layer(x)), states)


@jax.jit
@devices.over_rows
def _centred(states: jax.Array) -> jax.Array:
  return jax.lax.map(_centre_layer, states)


def _centre_layer(x: jax.Array) -> jax.Array:
  # Prompts of other lengths run other programs, which round equal states
  # apart. That must not pass for a representation.
  size = jnp.maximum(jnp.abs(x[0]), jnp.abs(x[0]).mean())
  varies = (jnp.ptp(x, axis=0) > grams.ROUNDING * size).any()
  return grams.standardize(x)[0] * varies
