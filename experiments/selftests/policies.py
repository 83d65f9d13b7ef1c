"""Each family's actions, against those of a CPU in float32."""

from collections.abc import Callable, Iterator
import dataclasses
import functools
import os
from typing import Any, NamedTuple

import jax
import numpy as np

from vlatrace_jax import fused_attention
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import precision
from vlatrace_jax.experiments.benchmarks import random_policies
from vlatrace_jax.experiments.selftests import checking
from vlatrace_jax.models import decoder
from vlatrace_jax.models.openvla import oft
from vlatrace_jax.models.openvla import synthetic as openvla_sizes
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.models.xvla import synthetic as xvla_sizes
from vlatrace_jax.system import variables

_KNOCKOUTS = ("baseline", "gen_no_image", "prefill")
_STORED_CHANNELS = 8  # Of each token. The layers have mixed the others in.


class Limits(NamedTuple):
  """The largest `checking.relative_error` that a correct machine may have."""

  states: float
  actions: float


# docs/selftest.md says how these were chosen.
LIMITS = {"float32": Limits(1e-4, 1e-4), "bfloat16": Limits(0.03, 0.05)}
# OpenVLA picks the likeliest of 256 bins, and a near tie may go either way.
_LIMIT_OF_BINNED_ACTIONS = {"float32": 0.01, "bfloat16": 0.1}


def _small_oft(dtype: str) -> policy_lib.Policy:
  full = openvla_sizes.FULL_SIZE
  tower: Any = {"depth": 1, "width": 32, "heads": 2, "mlp_width": 64}
  tower |= {"patch": 8, "grid": 8}
  backbone = dataclasses.replace(
    full,
    dino=dataclasses.replace(full.dino, **tower),
    siglip=dataclasses.replace(full.siglip, **tower),
    language=decoder.Config(
      depth=3,
      width=64,
      heads=2,
      key_heads=2,
      head_width=32,
      mlp_width=96,
      activation="silu",
    ),
    vocabulary=768,
  )
  # A tokenizer fitted here might differ between versions of SentencePiece.
  tokenizer = tiny_folder.SHIPPED / "openvla-tiny/c2" / tiny_folder.TOKENIZER
  config = oft.Config(backbone, horizon=8, action_width=7, state_width=8)
  return random_policies.openvla(config, dtype, tokenizer.read_bytes())


def _small_xvla(dtype: str) -> policy_lib.Policy:
  full = xvla_sizes.FULL_SIZE
  blocks: Any = {"depth": 2, "width": 64, "heads": 2, "mlp_width": 96}
  florence = dataclasses.replace(
    full.florence,
    stages=tuple(
      dataclasses.replace(stage, width=16, depth=1, heads=2, groups=2, window=4)
      for stage in full.florence.stages
    ),
    encoder=dataclasses.replace(full.florence.encoder, **blocks),
    vocabulary=512,
    positions=80,
  )
  actor = dataclasses.replace(full.actor, **blocks)
  config = dataclasses.replace(full, florence=florence, actor=actor, steps=4)
  return random_policies.xvla(config, dtype, image_size=64, horizon=8)


# Each takes a precision. The last two families have no trained small model.
FAMILIES: dict[str, Callable[[str], policy_lib.Policy]] = {
  "pi05": lambda dtype: models.load("pi05-tiny", dtype=dtype),
  "openvla": lambda dtype: models.load("openvla-tiny", dtype=dtype),
  "openvla_oft": _small_oft,
  "xvla": _small_xvla,
}


def checks(_: checking.Options) -> Iterator[checking.Check]:
  """Yields each family in each precision, and with the fused kernel."""
  for family in FAMILIES:
    for dtype in precision.DTYPES:
      yield checking.Check(
        f"policies/{family}/{dtype}",
        functools.partial(_check, family, dtype, fused=False),
      )
    yield checking.Check(
      f"policies/{family}/fused",
      functools.partial(_check, family, "bfloat16", fused=True),
    )


def record(_: checking.Options) -> dict[str, np.ndarray]:
  """Returns the values to store."""
  return {
    f"{family}_{name}": values
    for family, load in FAMILIES.items()
    for name, values in run(load("float32"), fused=False).items()
  }


def run(policy: policy_lib.Policy, *, fused: bool) -> dict[str, np.ndarray]:
  """Returns the last states and the actions, `[knockouts, frames, ...]`."""

  def act(weights: Any, inputs: Any, knockout: Any, noise: Any) -> Any:
    taps = policy_lib.Taps(hidden=True)
    context, record = policy.encode(weights, inputs, knockout, taps=taps)
    actions, _ = policy.decode(weights, context, noise, knockout)
    states = record["hidden"][-1, :, :_STORED_CHANNELS]
    return {"states": states, "actions": actions}

  def lower(switch: str) -> Any:
    with variables.restored():
      os.environ[fused_attention.SWITCH] = switch
      # A new function, since JAX would reuse the trace of an old one.
      return jax.jit(jax.vmap(act, (None, 0, 0, 0))).lower(*arguments)

  arguments = (policy.weights, *_batch(policy))
  program = lower("0")
  if fused:
    plain, program = program, lower("1")
    if program.as_text() == plain.as_text():
      raise checking.NotApplicableError("cuDNN takes none of its attention.")
  return {
    name: np.asarray(values).reshape(len(_KNOCKOUTS), -1, *values.shape[1:])
    for name, values in program.compile()(*arguments).items()
  }


def compare(
  family: str, dtype: str, found: checking.Arrays
) -> list[checking.Measurement]:
  """Returns the error of the worst knockout, so that none hides another's."""
  stored, limits = checking.read_stored("policies"), LIMITS[dtype]
  if family == "openvla":
    limits = limits._replace(actions=_LIMIT_OF_BINNED_ACTIONS[dtype])
  measurements = []
  for name, limit in limits._asdict().items():
    pairs = zip(found[name], stored[f"{family}_{name}"], strict=True)
    worst = np.max([checking.relative_error(*pair) for pair in pairs])
    measurements.append(checking.Measurement(f"error of {name}", worst, limit))
  return measurements


def _check(family: str, dtype: str, *, fused: bool) -> checking.Outcome:
  if fused and fused_attention.implementation() is None:
    raise checking.NotApplicableError("This device uses no fused attention.")
  found = run(FAMILIES[family](dtype), fused=fused)
  return checking.Outcome(compare(family, dtype, found))


def _batch(policy: policy_lib.Policy) -> Any:
  """Stacks inputs, knockouts and noise, for each knockout on each frame."""
  description, frames = policy.description, checking.read_stored("tabletop")
  prepared = [
    policy.prepare(str(instruction), images[: len(description.cameras)], state)
    for instruction, images, state in zip(
      frames["instructions"], frames["images"], frames["states"], strict=True
    )
  ]
  noises = np.random.RandomState(0).standard_normal(
    (len(prepared), *description.noise_shape)
  )
  rows = [
    (inputs, knockout_lib.named(name, description.stack), np.float32(noise))
    for name in _KNOCKOUTS
    for inputs, noise in zip(prepared, noises, strict=True)
  ]
  return jax.tree.map(lambda *values: np.stack(values), *rows)
