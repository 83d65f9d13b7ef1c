"""What `vt.run` captures, against the original implementations' recordings."""

import copy

import numpy as np
import pytest

from tests import small_tokenizers
from tests.parity import reference
from tests.parity import test_openvla
from tests.parity import test_pi05_openpi
from tests.parity import test_xvla
import vlatrace_jax as vt

assert_close = reference.assert_close

ATOL = 1e-4
SITES = [
  f"{stack}.{name}"
  for stack in ("prefix", "action")
  for name in ("resid_pre", "resid_post", "attention")
]


def first_cases(module):
  return reference.cases(f"{module.FOLDER}/case_0.npz")


def run(case):
  """Feeds the recorded inputs, whose tokenizer we do not always have."""
  policy = copy.copy(case.policy)
  policy.prepare = lambda *_: case.inputs
  policy.token_strings = lambda ids: list(map(str, ids))
  cameras, noise = policy.description.cameras, case.stored.get("noise")
  frame = vt.Frame.from_stacked("", cameras, case.stored["images_raw"])
  noise = None if noise is None else noise[None]
  out = vt.run(policy, [frame], capture=SITES, noise=noise)
  return {site: array[0] for site, array in out.activations.items()}


def states(found, stack):
  """Returns the input of the first layer, then each layer's output."""
  before, after = found[f"{stack}.resid_pre"], found[f"{stack}.resid_post"]
  np.testing.assert_array_equal(before[..., 1:, :, :], after[..., :-1, :, :])
  return np.concatenate([before[..., :1, :, :], after], axis=-3)


@pytest.mark.parametrize("file", first_cases(test_pi05_openpi))
def test_pi05(file):
  case = test_pi05_openpi.Case(file)
  found, stored = run(case), case.stored
  probed = states(found, "prefix")[:, case.at("probe")]
  assert_close(probed, stored["hidden_probe"], ATOL)
  first_step = states(found, "action")[0]
  assert_close(first_step, stored["action_hidden_first_step"], ATOL)
  weights = found["action.attention"].mean(axis=2)[..., case.ours]
  for step, name in [(0, "first"), (-1, "last")]:
    recorded = stored[f"attn_action_{name}_step"][..., case.theirs]
    assert_close(weights[step], recorded, ATOL)


@pytest.mark.parametrize("file", first_cases(test_openvla))
def test_openvla_and_oft(file, tmp_path):
  case = test_openvla.Case(file, small_tokenizers.llama(tmp_path))
  found, stored = run(case), case.stored
  hidden = np.concatenate([states(found, "prefix"), states(found, "action")], 1)
  assert_close(hidden[:, case.at("probe")], stored["hidden_probe"], ATOL)
  prefix, action = (
    found[f"{stack}.attention"].mean(axis=1) for stack in ("prefix", "action")
  )
  later_keys = action.shape[-1] - prefix.shape[-1]
  prefix = np.pad(prefix, [(0, 0), (0, 0), (0, later_keys)])
  weights = np.concatenate([prefix, action], axis=1)[:, case.at("readout")]
  assert_close(weights[..., case.real], stored["attn_action"], ATOL)


@pytest.mark.parametrize("file", first_cases(test_xvla))
def test_both_stacks_of_xvla(file, tmp_path):
  case = test_xvla.Case(file, small_tokenizers.bart(tmp_path, size=260))
  found, stored = run(case), case.stored
  probed = states(found, "prefix")[:, stored["idx_probe"]]
  assert_close(probed, stored["hidden_probe"], ATOL)
  actions = stored["policy_idx_action"]
  first_step = states(found, "action")[0][:, actions]
  assert_close(first_step, stored["action_hidden_first_step"], ATOL)
  weights = found["action.attention"].mean(axis=2)[:, :, actions]
  assert_close(weights[0], stored["attn_action_first_step"], ATOL)
  assert_close(weights[-1], stored["attn_action_last_step"], ATOL)
