"""Knockouts that provably act as others do are copied, with equal results."""

import numpy as np
import pandas
import pytest

from tests import families
from tests import toy
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.experiments.benchmarks import random_policies
from vlatrace_jax.interventions import building
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import pi0_network
from vlatrace_jax.plugins import policies as user_policies
from vlatrace_jax.runs import equivalents
from vlatrace_jax.runs import plan
from vlatrace_jax.runtime import acting

# The toy model's last layer is 2.
CONDITIONS = ["baseline", "prefill@2w1", "prefill@1w1", "prefill@2w3"]
STARTS = 3 * 2


def run(policy, folder, **options):
  """Returns a sweep's episodes, and how many of them were rolled out."""
  suite = toy.Suite()
  options = {"conditions": CONDITIONS, "trials": 2, "report": False} | options
  results = sweep.run(policy, suite, output_dir=folder, **options)
  return results.episodes, len(suite.resets)


def artifacts(folder):
  stills = {file.name: file.read_bytes() for file in folder.glob("stills/*")}
  actions = {
    file.name: np.load(file)["actions"].tobytes()
    for file in folder.glob("trajectories/*/*")
  }
  assert stills and actions
  return stills, actions


@pytest.fixture(scope="module")
def rolled_out(policy, tmp_path_factory):
  folder = tmp_path_factory.mktemp("all")
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(equivalents, "originals", lambda *_: {})
    episodes, count = run(policy, folder)
  assert count == 4 * STARTS
  return episodes, artifacts(folder)


# With many slots, the originals are still under way when copies are due.
@pytest.mark.parametrize("slots", [1, 32])
def test_copies_are_what_rollouts_give(policy, rolled_out, tmp_path, slots):
  episodes, count = run(policy, tmp_path, batch_size=slots)
  assert count == 2 * STARTS
  pandas.testing.assert_frame_equal(episodes, rolled_out[0])
  assert artifacts(tmp_path) == rolled_out[1]


def test_stored_episodes_are_copied_too(policy, tmp_path):
  run(policy, tmp_path, conditions=CONDITIONS[:1])
  episodes, count = run(policy, tmp_path, conditions=CONDITIONS[:2])
  assert (len(episodes), count) == (2 * STARTS, 0)


def test_shards_run_the_equivalents_whose_originals_they_lack(
  policy, rolled_out, tmp_path
):
  for shard in range(3):
    episodes, _ = run(policy, tmp_path, shard=f"{shard}/3")
  pandas.testing.assert_frame_equal(episodes, rolled_out[0])


def test_an_equivalent_with_a_video_is_rolled_out(policy, tmp_path):
  _, count = run(policy, tmp_path, conditions=CONDITIONS[:2], videos=2)
  assert count == STARTS + 1
  assert len(list(tmp_path.glob("videos/*.mp4"))) == 2


def equivalents_of(policy):
  stack = policy.description.stack
  names = ["prefill", "gen_no_image", "prefill+gen_no_text", "gen_no_text"]
  if policy.description.family in ("pi0", "smolvla"):
    names.append("proprio:image")
  conditions = building.expand(["baseline", *names], stack, [1, 3], ["all"])
  distinct = plan.first_of_each_digest(conditions)
  return distinct, equivalents.originals(distinct, policy)


def load(family, folder):
  if family == "smolvla":
    return models.load(families.write_smolvla(folder))
  config = {"pi05": network.Config, "pi0": pi0_network.Config}[family]
  return random_policies.pi05(config(**vars(toy.CONFIG)), "float32")


@pytest.mark.parametrize("family", ["pi05", "pi0", "smolvla"])
def test_knockouts_are_equivalent_only_if_their_actions_are_equal(
  family, tmp_path
):
  policy = load(family, tmp_path)
  distinct, originals = equivalents_of(policy)
  query = families.query(policy)
  queries = [query.replace(condition=one) for one in distinct.values()]
  chunks = dict(
    zip(distinct, acting.Actor(policy).normalized_actions(queries), strict=True)
  )
  assert len(originals) >= 3
  for equivalent, original in originals.items():
    np.testing.assert_array_equal(chunks[equivalent], chunks[original])


def test_other_families_and_users_wrappers_have_no_equivalents(policy):
  class Wrapper:
    def __getattr__(self, name):
      return getattr(policy, name)

  assert equivalents_of(policy)[1]
  assert not equivalents_of(user_policies.complete(Wrapper()))[1]
  assert not equivalents_of(models.load("openvla-tiny"))[1]
