"""π0.5 with LoRA against a recording of openpi, and in PyTorch's layouts."""

import dataclasses
import json
import pathlib
import shutil

from flax import traverse_util
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors import numpy as safetensors_numpy

from tests import toy
from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.models import vit
from vlatrace_jax.models.pi05 import torch_weights

RECORDING = np.load(
  pathlib.Path(__file__).parent / "fixtures/openpi_lora/recording.npz"
)
STATE = np.linspace(-0.9, 0.9, 8)


def act_with_lora(checkpoint, folder, scale=1):
  shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("params"))
  flat = {
    name: np.float32(weight) * (scale if "lora_" in name else 1)
    for name, weight in RECORDING.items()
    if name.startswith("params/")
  }
  tree = traverse_util.unflatten_dict(flat, sep="/")
  ocp.PyTreeCheckpointer().save(folder / "params", tree)
  policy = toy.load_policy(folder)
  inputs = policy_lib.Inputs(
    RECORDING["images"].repeat(28, 1).repeat(28, 2),
    RECORDING["ids"],
    np.full(len(RECORDING["ids"]), tokens.Role.INSTRUCTION),
  )
  baseline = knockout.none(policy.description.stack)

  @jax.jit
  def act(weights):
    context, _ = policy.encode(weights, inputs, baseline)
    return policy.decode(weights, context, RECORDING["noise"], baseline)[0]

  return act(policy.weights)


def test_lora_is_applied_as_openpi_applies_it(checkpoint, tmp_path):
  expected = RECORDING["actions"]
  ours = act_with_lora(checkpoint, tmp_path / "whole")
  np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)
  without = act_with_lora(checkpoint, tmp_path / "base", scale=0)
  assert np.abs(without - expected).max() > 0.01


@pytest.fixture
def torch_step(checkpoint, tmp_path):
  """A step of openpi's PyTorch trainer."""
  step = tmp_path / "run/100"
  shutil.copytree(checkpoint, step, ignore=shutil.ignore_patterns("params"))
  replace = dataclasses.replace
  config = replace(
    toy.CONFIG,
    vision=vit.Config(1, 16, 16, 8, 4, 2),
    language=replace(toy.CONFIG.language, key_heads=1),
  )
  rng = np.random.default_rng(0)
  safetensors_numpy.save_file(
    {
      name: 0.2 * rng.standard_normal(shape, np.float32)
      for name, shape in torch_weights.layout_of(config).shapes.items()
    },
    step / "model.safetensors",
  )
  (step / "metadata.pt").write_text("A pickle that must not be opened.")
  return step


def test_a_pytorch_step_needs_its_recipe_like_any_other(torch_step):
  policy = toy.load_policy(torch_step.parent)
  assert policy.description.noise_shape == (10, toy.CONFIG.action_width)
  stored = safetensors_numpy.load_file(torch_step / "model.safetensors")
  np.testing.assert_array_equal(
    policy.weights.action_in.kernel[...], stored["action_in_proj.weight"].T
  )
  with pytest.raises(errors.UserError, match="openpi_config"):
    models.load(torch_step)


def as_lerobot(step, mode="QUANTILES", **changes):
  cameras = [f"observation.images.{name}" for name in ("image", "image2")]
  settings = {
    "type": "pi05",
    "input_features": {name: {"type": "VISUAL"} for name in cameras},
    **{"chunk_size": 6, "n_action_steps": 3, "max_state_dim": 32, **changes},
  }
  normalizer = {
    "registry_name": "normalizer_processor",
    "config": {"norm_map": {"STATE": mode, "ACTION": mode}},
    "state_file": "statistics.safetensors",
  }
  (step / "config.json").write_text(json.dumps(settings))
  (step / "policy_preprocessor.json").write_text(
    json.dumps({"steps": [normalizer]})
  )
  values = {"q01": -1, "q99": 3, "mean": 0.5, "std": 2, "min": -4, "max": 4}
  safetensors_numpy.save_file(
    {
      f"{feature}.{name}": np.full(width, value, np.float32)
      for feature, width in [("action", 7), ("observation.state", 8)]
      for name, value in values.items()
    },
    step / "statistics.safetensors",
  )
  return step


@pytest.mark.parametrize(
  ("mode", "ends"),
  [("QUANTILES", [-1, 3]), ("MEAN_STD", [-1.5, 2.5]), ("MIN_MAX", [-4, 4])],
)
def test_lerobots_normalization_modes(torch_step, mode, ends):
  policy = models.load(as_lerobot(torch_step, mode), pad_state=False)
  actions = policy.to_env(np.outer([-1, 1], np.ones(9)), STATE)
  np.testing.assert_allclose(actions, np.outer(ends, np.ones(7)), atol=1e-6)
  assert policy.description.replan_steps == 3


def test_an_older_lerobots_prompt_is_never_guessed(torch_step):
  def spelled(**options):
    policy = models.load(torch_step, **options)
    inputs = policy.prepare("", np.zeros((2, 8, 8, 3), np.uint8), STATE)
    digits = inputs.token_ids[inputs.text_roles == tokens.Role.PROPRIO]
    return policy._tokenizer._pieces.decode(digits.tolist()).split()

  as_lerobot(torch_step)
  with pytest.raises(errors.UserError, match="pad_state"):
    spelled()
  short = spelled(pad_state=False)
  assert spelled(pad_state=True) == short + ["128"] * 24
  as_lerobot(torch_step, use_proprioceptive_memory=False)
  assert spelled() == short


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"use_relative_actions": True}, "use_relative_actions"),
    ({"num_inference_steps": 5}, "only 10 can be run"),
    ({"mode": "QUANTILE10"}, "lacks QUANTILE10 statistics"),
    ({"input_features": {}}, "lists no camera"),
  ],
)
def test_what_would_run_another_model_is_refused(torch_step, changes, message):
  with pytest.raises(errors.UserError, match=message):
    models.load(as_lerobot(torch_step, **changes), pad_state=False)
