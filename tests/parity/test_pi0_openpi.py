"""π0 against openpi's outputs, from raw images to the robot's units."""

import pathlib

import numpy as np
import pytest

from tests.parity import reference
from tests.parity import test_pi_robots
import vlatrace_jax as vt

STATES, ACTIONS = 2e-4, 1e-3

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures/pi0_openpi"
OWN_CASES = [
  pytest.param(file, id=str(np.load(file)["openpi_config"]))
  for file in sorted(FIXTURES.glob("case_*.npz"))
]
GIVEN_CASES = reference.cases("models/pi0_openpi*/case_*.npz")


@pytest.mark.parametrize("file", [*GIVEN_CASES, *OWN_CASES])
def test_the_prefix_the_actions_and_knockouts(file):
  stored, site = np.load(file, allow_pickle=False), "prefix.resid_post"
  policy = vt.models.load(
    file.parent / "checkpoint",
    openpi_config=str(stored["openpi_config"]),
    tokenizer=file.parent / "tokenizer.model",
    dtype="float32",
  )
  frames, noise = [test_pi_robots.frame_of(stored)], stored["noise"][None]

  def run(label):
    return vt.run(policy, frames, label, noise=noise, capture=[site])

  usual = run("baseline")
  real = np.flatnonzero(usual.roles[0] != vt.tokens.Role.PADDING)
  states = usual.activations[site][0][:, real[stored["probed"]]]
  reference.assert_states(states, stored["prefix_states"], STATES, stored)
  reference.assert_close(usual.actions[0], stored["actions"], ACTIONS)
  assert len(stored["ko_names"])
  for label in stored["ko_names"].tolist():
    recorded = stored[f"ko.{label}.actions"]
    assert np.abs(recorded - stored["actions"]).max() > 2 * ACTIONS
    reference.assert_close(run(label).actions[0], recorded, ACTIONS)
