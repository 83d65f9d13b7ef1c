"""Full-size programs, traced as for an accelerator and lowered for both."""

import dataclasses
import re

from flax import nnx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import families
from tests import toy
from vlatrace_jax import cka
from vlatrace_jax import envs
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import sites
from vlatrace_jax.envs.tabletop import environment as environment_lib
from vlatrace_jax.envs.tabletop import mjx_engine
from vlatrace_jax.envs.tabletop import physics
from vlatrace_jax.models import named_weights
from vlatrace_jax.models.openvla import synthetic as openvla
from vlatrace_jax.models.pi05 import network as pi05
from vlatrace_jax.models.smolvla import synthetic as smolvla
from vlatrace_jax.models.xvla import synthetic as xvla
from vlatrace_jax.probes.representations import comparing
from vlatrace_jax.runtime import acting

Shape = jax.ShapeDtypeStruct
ROWS = 32


@pytest.fixture
def lower(monkeypatch):
  def lower(program, *arguments):
    with monkeypatch.context() as patch:
      patch.setattr(jax, "default_backend", lambda: "gpu")
      exported = jax.export.export(program, platforms=["cuda", "tpu"])
      text = exported(*arguments).mlir_module()
    assert not re.search(r"f64\b|callback|infeed|outfeed|\.(send|recv)\b", text)
    return text

  return lower


def rows(tree, count):
  return jax.tree.map(lambda it: Shape((count, *it.shape), it.dtype), tree)


def test_the_check_finds_doubles_and_callbacks(lower):
  with jax.enable_x64(), pytest.raises(AssertionError):
    lower(jax.jit(jnp.sin), np.ones(3))
  with pytest.raises((AssertionError, NotImplementedError, ValueError)):
    lower(jax.jit(lambda x: jax.pure_callback(np.sin, x, x)), np.float32(1))


@pytest.mark.parametrize("family", ["pi05", *families.WRITERS])
def test_a_policy_lowers_and_holds_no_mask_for_all_layers(
  lower, family, checkpoint, tmp_path
):
  # A small policy's program, on the weights and inputs of the real one.
  if family == "pi05":
    policy = toy.load_policy(checkpoint)
    config, blocks, noise = pi05.FULL_SIZE, pi05.FULL_SIZE.language, (10, 32)
  else:
    policy = models.load(families.WRITERS[family](tmp_path))
    config, blocks, noise = xvla.FULL_SIZE, xvla.FULL_SIZE.actor, (30, 20)
  if family.startswith("openvla"):
    config = dataclasses.replace(
      policy.weights.config, backbone=openvla.FULL_SIZE
    )
    blocks, noise = openvla.FULL_SIZE.language, (0,)
  side, least_weights = 224, 8e8
  if family == "smolvla":
    cameras = policy.weights.config.backbone.cameras
    backbone = dataclasses.replace(smolvla.FULL_SIZE.backbone, cameras=cameras)
    config = dataclasses.replace(smolvla.FULL_SIZE, backbone=backbone)
    blocks, noise, side, least_weights = config.expert, (50, 32), 512, 4e8
  skeleton = nnx.eval_shape(
    lambda: type(policy.weights)(config, rngs=nnx.Rngs(0))
  )
  weights = {
    name: Shape(it.shape, jnp.dtype(named_weights.dtype_of(name, "bfloat16")))
    for name, it in named_weights.of(skeleton).items()
  }
  assert sum(it.size for it in weights.values()) > least_weights
  policy.description = dataclasses.replace(
    policy.description, noise_shape=noise
  )
  actor = acting.Actor(policy)
  inputs, _, seed, *_ = actor.row(families.query(policy))
  pictures = (len(inputs.images), side, side, inputs.images.shape[-1])
  inputs = inputs._replace(images=Shape(pictures, inputs.images.dtype))
  encoder = None
  if family == "xvla":
    sizes = config.florence.encoder
    encoder = knockout.Stack(sizes.depth, sizes.heads, frozenset())
  stack = knockout.Stack(
    blocks.depth, blocks.heads, frozenset(), encoder=encoder
  )
  batch = rows((inputs, sites.none(stack), seed, None), ROWS)
  leaves, structure = jax.tree.flatten(
    (named_weights.fill(skeleton, weights), *batch)
  )
  text = lower(
    jax.jit(lambda *it: actor.program(*structure.unflatten(it))), *leaves
  )
  masks = [
    list(map(int, sizes.split("x")))
    for sizes in set(re.findall(r"tensor<([0-9x]+)xi1>", text))
  ]
  by_token = [it for it in masks if len(it) > 2 and min(it[-2:]) > 100]
  assert by_token
  # At most one for each row and head, of one layer.
  assert all(np.prod(it[:-2]) <= ROWS * blocks.heads for it in by_token)


def test_the_tabletop_lowers(lower):
  world = envs.load("tabletop_goal").open([0], physics="mjx", slots=1)
  slots = 4096
  state, progress, score, goals = jax.tree.map(
    lambda it: Shape(
      (slots, *it.shape[1:]), jax.dtypes.canonicalize_dtype(it.dtype)
    ),
    (world.state, physics.no_progress(1), world._score, world._goals),
  )

  def replan(state, progress, score, goals, actions, counts):
    seen = environment_lib._draw_slots(
      state.configuration, None, counts > 0, ("main", "wrist"), True
    )
    state, after = mjx_engine.advance(state, progress, actions, counts)
    return (
      seen,
      state,
      environment_lib._keep_score(
        score, goals, state, progress, after, actions
      ),
    )

  given = (Shape((slots, 7), "f4"), Shape((slots,), "i4"))
  leaves, structure = jax.tree.flatten((state, progress, score, goals, *given))
  lower(
    jax.jit(lambda *it: jax.tree.leaves(replan(*structure.unflatten(it)))),
    *leaves,
  )


def test_cka_lowers(lower):
  def study(states):
    first, second = states[:2]
    key, groups = jax.random.key(0), np.arange(200) // 20
    return [
      *(cka.layerwise(first, second), cka.pairwise(first), cka.drift(states)),
      cka.rbf_cka(first[0], second[0], debiased=True),
      *cka.interval(first, second, groups=groups),
      cka.permutation_floor(key, first, second, groups=groups),
      comparing._products(first),
    ]

  lower(jax.jit(study), Shape((3, 32, 200, 4096), jnp.bfloat16))
