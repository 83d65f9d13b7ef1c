"""Checks what CKA needs of a user's model."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from vlatrace_jax import knockout
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.conformance import calling
from vlatrace_jax.plugins import problems

_NEEDED = {
  "prepare_probe": "`prepare_probe(text, image)` for CKA, returning `Inputs`"
}
_POOLED = policy_lib.Taps(pooled=(tokens.IMAGE, tokens.TEXT))


def faults(model: Any) -> Iterator[problems.Problem]:
  """Yields what keeps a model from being a `policy.Encoder`."""
  if absent := list(problems.missing("policy", model.inner, _NEEDED)):
    yield from absent
    return
  fix = "Let it take any text, and an image of any size."
  with problems.blamed_on("policy.prepare_probe", fix):
    inputs = model.prepare_probe("a bowl", np.zeros((48, 64, 3), np.uint8))
  stack = model.description.stack

  def encode(*arguments: Any) -> Any:
    with problems.blamed_on("policy.encode", "Let it take `taps`."):
      encoded = model.encode(*arguments, taps=_POOLED)
    return calling.pair("encode", "context", encoded)[1].get("pooled")

  weights = calling.weights_of(model)
  pooled = jax.eval_shape(encode, weights, inputs, knockout.none(stack))
  shape = ((stack.encoder or stack).depth + 1, len(_POOLED.pooled))
  if getattr(pooled, "shape", ())[:-1] != shape:
    yield problems.Problem(
      "policy.encode",
      f"For two sets of roles, its `pooled` tap is "
      f"{problems.describe(pooled)}.",
      f"Record [{shape[0]}, sets, width]: the mean state of each set in "
      "`taps.pooled`, before the first layer and after each.",
    )
