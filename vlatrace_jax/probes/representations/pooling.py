"""Shows samples to a model, and keeps each layer's pooled states."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import policy
from vlatrace_jax.probes.representations import banks
from vlatrace_jax.probes.representations import samples as samples_lib
from vlatrace_jax.runtime import batching

_TAPS = policy.Taps(pooled=tuple(banks.VIEWS.values()))


class Pooler:
  """Runs one model. Only the pooled views leave its layer scan."""

  def __init__(self, model: policy.Encoder, batch_size: int | None = None):
    self._model = model
    self._runner = batching.Runner(model, batch_size)
    self._program = self._runner.compile(self._pool)

  @property
  def batch_size(self) -> int:
    """How many samples make one call of the model, on all its devices."""
    return self._runner.batch_size * len(self._runner.mesh.devices)

  def release(self) -> None:
    """Frees the model's weights."""
    self._runner.release()
    self._model.release()

  def __call__(self, samples: Sequence[samples_lib.Sample]) -> banks.Bank:
    """Returns the states after each layer."""
    model = self._model
    rows = {
      index: (model.prepare_probe(sample.prompt, sample.image()),)
      for index, sample in enumerate(samples)
    }
    pooled = batching.fetch(
      self._runner.start(self._program, self._runner.weights, rows)
    )
    for index, states in pooled.items():
      if not np.isfinite(states).all():
        raise errors.UserError(
          f"{model.description.origins['checkpoint']} gives NaN or infinity "
          f"for the sample {samples[index].id!r}. Try "
          f"{errors.option('dtype')}=float32."
        )
    views = np.stack([pooled[index] for index in rows]).transpose(2, 1, 0, 3)
    return banks.Bank(
      ids=[sample.id for sample in samples],
      layers=range(views.shape[1]),
      views=dict(zip(banks.VIEWS, views, strict=True)),
      details={
        "sample_digests": [sample.digest for sample in samples],
        "prompts": [sample.prompt for sample in samples],
        "groups": [sample.group for sample in samples],
      },
    )

  def _pool(self, weights: Any, inputs: policy.Inputs) -> jax.Array:
    nothing = knockout.none(self._model.description.stack)
    _, record = self._model.encode(weights, inputs, nothing, taps=_TAPS)
    return record["pooled"][1:]
