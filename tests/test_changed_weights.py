"""A folder notices weights that a program has edited in place."""

import numpy as np
import pytest

from tests import instant
from tests import toy
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.plugins import policies


def scaled(policy, factor):
  weight = policy.weights.expert.out
  weight[...] = weight[...] * factor
  return policy


def test_an_edited_model_and_the_stored_one_are_never_pooled(
  checkpoint, policy, tmp_path, monkeypatch
):
  instant.skip_rollouts(monkeypatch)

  def run(model, trials):
    return sweep.run(
      model,
      toy.Suite(),
      conditions=["baseline"],
      tasks=[0],
      trials=trials,
      output_dir=tmp_path,
      report=False,
    )

  run(scaled(toy.load_policy(checkpoint), 0), trials=1)
  with pytest.raises(errors.UserError, match="checkpoint is content"):
    run(policy, trials=2)
  again = run(scaled(toy.load_policy(checkpoint), 0), trials=2)
  assert again.summary["episodes"].tolist() == [2]


def test_the_digest_follows_every_edit(checkpoint, policy):
  edited = toy.load_policy(checkpoint)
  weight = edited.weights.expert.out
  original = weight.get_value()
  seen = [edited.digest, scaled(edited, 2).digest, scaled(edited, 2).digest]
  weight.set_value(values := np.array(original) + 1)
  seen.append(edited.digest)
  values += 1
  seen.append(edited.digest)
  assert seen[0] == policy.digest and len(set(seen)) == 5
  weight.set_value(original + 0)
  assert edited.digest == policy.digest


def test_an_edit_is_never_undone_by_reading_the_checkpoint_again():
  edited = scaled(models.load("pi05-tiny"), 0)
  edited.release()
  resumed = edited.resuming({"dtype": "bfloat16"})
  assert not resumed.weights.expert.out[...].any()


def test_a_users_policy_is_digested_anew(checkpoint):
  inner = toy.load_policy(checkpoint)
  wrapped = policies.UserPolicy(inner, "", {})
  before = wrapped.digest
  scaled(inner, 0)
  assert wrapped.digest != before
