"""Writes a tiny π0.5 or π0 for any robot, as lerobot would save it."""

import dataclasses
import json

import numpy as np
from safetensors import numpy as safetensors_numpy

from tests import toy
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.models import vit
from vlatrace_jax.models.pi05 import pi0_network
from vlatrace_jax.models.pi05 import prompt
from vlatrace_jax.models.pi05 import torch_weights

CONFIG = dataclasses.replace(
  toy.CONFIG,
  vision=vit.Config(1, 16, 16, 8, 4, 2),
  language=dataclasses.replace(toy.CONFIG.language, key_heads=1),
)
PREFIX = "observation.images."
_TOKENIZER = prompt.fit_tokenizer(catalog.all_instructions(), CONFIG.vocabulary)


def step(name, **config):
  return {"registry_name": name, "config": config}


def write(
  folder,
  *,
  family="pi05",
  cameras=("image", "image2"),
  rename=None,
  widths=(8, 7),
  mode="QUANTILES",
  statistics=None,
  before=(),
  after=(),
  **settings,
):
  """Writes a checkpoint.

  Args:
    folder: Where.
    family: `pi05` or `pi0`.
    cameras: Those that its config lists.
    rename: Its rename map, without the cameras' prefix.
    widths: Of the state and an action.
    mode: How both are normalized.
    statistics: Replaces or adds some, by their stored names.
    before: More steps, before the normalizer.
    after: More steps, after the unnormalizer.
    **settings: More of its config.
  """
  folder.mkdir(parents=True)
  config = pi0_network.Config(**vars(CONFIG)) if family == "pi0" else CONFIG
  rng = np.random.default_rng(0)
  weights = {
    name: 0.3 * rng.standard_normal(shape, np.float32)
    for name, shape in torch_weights.layout_of(config).shapes.items()
  }
  safetensors_numpy.save_file(weights, folder / "model.safetensors")
  (folder / "tokenizer.model").write_bytes(_TOKENIZER)

  usual = {"q01": -1, "q99": 1, "mean": 0.5, "std": 2}
  stored = {
    f"{feature}.{name}": np.full(width, value)
    for feature, width in zip(
      ("observation.state", "action"), widths, strict=True
    )
    for name, value in usual.items()
  } | (statistics or {})
  safetensors_numpy.save_file(
    {name: np.float32(values) for name, values in stored.items()},
    folder / "statistics.safetensors",
  )
  scaling = {
    "config": {"norm_map": {"STATE": mode, "ACTION": mode}},
    "state_file": "statistics.safetensors",
  }
  rename_map = {
    PREFIX + old: PREFIX + new for old, new in (rename or {}).items()
  }
  # A fine-tune keeps its base model's width of the state.
  features = {"observation.state": {"type": "STATE", "shape": [32]}}
  features |= {PREFIX + name: {"type": "VISUAL"} for name in cameras}
  for name, content in {
    "config.json": {
      "type": family,
      "input_features": features,
      "chunk_size": 4,
      "n_action_steps": 2,
      "max_state_dim": 32,
      "use_relative_actions": False,
      **settings,
    },
    "policy_preprocessor.json": {
      "steps": [
        step("rename_observations_processor", rename_map=rename_map),
        *before,
        {"registry_name": "normalizer_processor", **scaling},
      ]
    },
    "policy_postprocessor.json": {
      "steps": [{"registry_name": "unnormalizer_processor", **scaling}, *after]
    },
  }.items():
    (folder / name).write_text(json.dumps(content))
  return folder
