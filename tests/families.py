"""Tiny random checkpoints of the other families, in their real layouts."""

import dataclasses

import numpy as np

from tests import torch_files
from vlatrace_jax import observations
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.interventions import building
from vlatrace_jax.models import decoder
from vlatrace_jax.models.checkpoints import random_shards
from vlatrace_jax.models.openvla import oft
from vlatrace_jax.models.openvla import stored
from vlatrace_jax.models.openvla import synthetic as openvla
from vlatrace_jax.models.smolvla import synthetic as smolvla
from vlatrace_jax.models.xvla import synthetic as xvla
from vlatrace_jax.runtime import querying

replace = dataclasses.replace

_TOWER = {"depth": 1, "width": 16, "mlp_width": 24, "patch": 4, "grid": 2}
PRISMATIC = replace(
  openvla.FULL_SIZE,
  dino=replace(openvla.FULL_SIZE.dino, **_TOWER),
  siglip=replace(openvla.FULL_SIZE.siglip, **_TOWER),
  language=decoder.Config(3, 16, 2, 2, 8, 20, activation="silu"),
  vocabulary=576,
)
_FULL = xvla.FULL_SIZE
XVLA = replace(
  _FULL,
  florence=replace(
    _FULL.florence,
    stages=tuple(
      replace(stage, width=8, depth=1, heads=2, groups=2, window=3)
      for stage in _FULL.florence.stages
    ),
    encoder=replace(
      _FULL.florence.encoder, depth=2, width=12, heads=3, mlp_width=16
    ),
    vocabulary=512,
    positions=102,  # For 224 px too.
  ),
  actor=replace(_FULL.actor, depth=3, width=16, heads=2, mlp_width=20),
  soft_prompts=2,
  steps=2,
)
_SMOLVLM = smolvla.FULL_SIZE.backbone
SMOLVLA = replace(
  smolvla.FULL_SIZE,
  backbone=replace(
    _SMOLVLM,
    vision=replace(_SMOLVLM.vision, **_TOWER | {"heads": 2, "grid": 4}),
    stored_grid=4,
    shuffle=2,
    language=decoder.Config(3, 16, 4, 2, 4, 20, activation="silu"),
    vocabulary=512,
  ),
  expert_width=12,
  expert_mlp_width=20,
  kinds=smolvla.FULL_SIZE.kinds[:3],
  steps=2,
)


def write_openvla(folder, key="libero_spatial_no_noops", seed=0):
  sentences = catalog.all_instructions()
  openvla.write(folder, PRISMATIC, sentences, unnorm_key=key, seed=seed)
  return folder


def write_oft(
  folder, key="libero_spatial_no_noops", step="latest", sizes=(8, 7, 8)
):
  write_openvla(folder, key)
  shapes = stored.layout_of(oft.Config(PRISMATIC, *sizes)).shapes
  pool = np.random.default_rng(0).standard_normal(9999, np.float32)
  for part in ("action_head", "proprio_projector"):
    tensors = {
      name.replace(part, "module"): random_shards.draw(name, shape, pool)
      for name, shape in shapes.items()
      if name.startswith(part)
    }
    torch_files.save(tensors, folder / f"{part}--{step}_checkpoint.pt")
  return folder


def write_xvla(folder, image_size=64):
  sentences = catalog.all_instructions()
  xvla.write(folder, XVLA, sentences, image_size=image_size, horizon=4)
  return folder


def write_smolvla(folder, grid=2, seed=0):
  """Writes one for LIBERO, with `grid` tokens on an image's side."""
  vision = replace(SMOLVLA.backbone.vision, grid=2 * grid)
  backbone = replace(SMOLVLA.backbone, vision=vision, stored_grid=vision.grid)
  config, sentences = (
    replace(SMOLVLA, backbone=backbone),
    catalog.all_instructions(),
  )
  smolvla.write(folder, config, sentences, horizon=4, seed=seed)
  return folder


WRITERS = {
  "openvla": write_openvla,
  "openvla_oft": write_oft,
  "xvla": write_xvla,
  "smolvla": write_smolvla,
}


def query(policy, label="baseline", text="open the drawer", seed=0):
  described, rng = policy.description, np.random.RandomState(seed)
  images = rng.randint(0, 256, (len(described.cameras), 32, 32, 3), np.uint8)
  return query_of(policy, label, text, images, np.linspace(0, 1, 8))


def query_of(policy, label, text, images, state, seed=(0, "", 0, 0, 0)):
  described = policy.description
  return querying.Query(
    observations.Frame.from_stacked(text, described.cameras, images, state),
    building.parse(label, described.stack),
    querying.noise_seed(*seed),
  )


def prepare(policy, frame):
  images = frame.stacked(policy.description.cameras)
  return policy.prepare(frame.instruction, images, frame.state)


def watch_traces(monkeypatch):
  """Returns a list that grows each time JAX traces the forward call."""
  traces, noise = [], querying.noise
  monkeypatch.setattr(
    querying, "noise", lambda *given: traces.append(1) or noise(*given)
  )
  return traces
