"""Finds the recordings in the folder that VLATRACE_REFERENCE names."""

import json
import os
import pathlib

import jax
import numpy as np
import pytest

from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.models.checkpoints import tensors

_NAMED = os.environ.get("VLATRACE_REFERENCE")
ROOT = pathlib.Path(_NAMED).expanduser().absolute() if _NAMED else None
# `.ci/run` accepts no other reason for a parity test to skip.
ABSENT = "the reference folder holds no"


def cases(pattern):
  """Returns a parameter for each matching file, or one that skips."""
  if ROOT is not None and not ROOT.is_dir():
    raise FileNotFoundError(f"VLATRACE_REFERENCE={_NAMED} is not a folder.")
  found = sorted(ROOT.glob(pattern)) if ROOT else []
  if not found:
    reason = f"{ABSENT} {pattern}" if ROOT else "VLATRACE_REFERENCE is not set"
    return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
  return [pytest.param(f, id=f"{f.parent.name}-{f.stem}") for f in found]


def assert_close(ours, theirs, atol):
  assert np.shape(ours) == np.shape(theirs)
  np.testing.assert_allclose(
    *(ours, theirs),
    rtol=0,
    atol=atol,
    equal_nan=False,
    err_msg=f"The largest recorded value is {np.abs(theirs).max():.3g}.",
  )
  if os.environ.get("VLATRACE_SHOW_ERRORS"):
    print(f"within {np.abs(np.subtract(ours, theirs)).max():.1e} of {atol}")


def size_of(states):
  """Returns what to divide trained states by, to compare them as small ones.

  Tolerances were set on random states, which stay below 10. Trained ones have
  channels in the hundreds or more, and float32's error grows with them.
  """
  return np.maximum(1, np.abs(states).max(axis=-1, keepdims=True) / 10)


def assert_states(ours, theirs, atol, stored):
  """Compares hidden states, in proportion to their size if they are trained."""
  scale = size_of(theirs) if stored.get("is_trained") else 1
  assert_close(ours / scale, theirs / scale, atol)


def check_pooled(policy, inputs, stored, atol, text=tokens.TEXT):
  """The views pooled inside the layer scan are the recorded means."""
  taps = policy_lib.Taps(pooled=(tokens.IMAGE, text))
  nothing = knockout.none(policy.description.stack)
  _, record = jax.jit(policy.encode, static_argnames="taps")(
    policy.weights, inputs, nothing, taps=taps
  )
  assert_states(
    record["pooled"][:, 0], stored["hidden_image_mean"], atol, stored
  )
  assert_states(
    record["pooled"][:, 1], stored["hidden_text_mean"], atol, stored
  )


def listed(manifest):
  """Returns a full-size manifest's groups as tensors that cannot be read."""
  return {
    group: {
      name: tensors.Tensor(name, tuple(shape), None)
      for name, shape in it.items()
    }
    for group, it in json.loads(manifest.read_text())["tensors"].items()
  }


def check_accepts_exactly(layout, stored):
  """The layout takes these tensors, and no fewer, more or other ones."""
  layout.check(stored, "the manifest")
  assert not layout.unfilled()
  for name in sorted(layout.shapes)[::37]:
    tensor = stored[name]
    without = {key: it for key, it in stored.items() if key != name}
    for broken in (
      without,
      without | {name: tensor._replace(shape=(3, *tensor.shape))},
      stored | {f"x{name}": tensor},
    ):
      with pytest.raises(errors.UserError, match=f"{tensor.name}|{name}"):
        layout.check(broken, "the manifest")
