"""What must hold for any weights."""

import functools

import jax
import numpy as np
import pytest
import sentencepiece

from tests import families
from tests import toy
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.tokens import Role

STATE = np.linspace(-2, 5, 8)


def pictures(seed=0):
  return np.random.RandomState(seed).randint(0, 256, (2, 16, 16, 3), np.uint8)


def query(
  policy, label="baseline", *, images=None, text="open the drawer", trial=0
):
  images = pictures() if images is None else images
  return families.query_of(
    policy, label, text, images, STATE, (0, "s", 0, trial, 0)
  )


@functools.cache
def actor(policy):
  return acting.Actor(policy, 1)


def act(policy, *arguments, **options):
  return actor(policy).act([query(policy, *arguments, **options)])[0]


def forward(policy, inputs, label="baseline", **options):
  asked = query(policy, label)
  noise = querying.noise(asked.noise_seed, policy.description.noise_shape)
  context, _ = policy.encode(
    policy.weights, inputs, asked.condition.knockout, **options
  )
  return policy.decode(
    policy.weights, context, noise, asked.condition.knockout, **options
  )


def test_only_the_combined_knockout_removes_vision(policy):
  def change(label):
    return np.abs(
      act(policy, label) - act(policy, label, images=pictures(1))
    ).max()

  assert change("gen_no_image") > 1e-4
  assert change("prefill") > 1e-4
  assert change("prefill+gen_no_image") == 0


def test_a_prefill_knockout_in_the_last_layer_changes_nothing(policy):
  np.testing.assert_array_equal(act(policy, "prefill@2"), act(policy))
  assert np.abs(act(policy, "prefill@1") - act(policy)).max() > 1e-5


def test_a_head_loses_its_share_of_attention_and_no_other_does(policy):
  inputs = policy.prepare("open the drawer", pictures(), STATE)
  wrist = policy.roles(inputs) == Role.WRIST_IMAGE

  def seen(label):
    record = forward(
      policy, inputs, label, taps=policy_lib.Taps(attention=True)
    )[1]
    return np.asarray(record["attention"])[0, 0][:, wrist]

  whole = seen("baseline")
  shares = [whole - seen(f"action:wrist@0h{head}") for head in range(4)]
  assert (np.array(shares) > 0).all()
  np.testing.assert_allclose(sum(shares), whole, atol=1e-6)
  assert not seen("action:wrist@0").any()


def test_recording_and_padding_leave_actions_alone(policy):
  inputs = policy.prepare("open the drawer", pictures(), STATE)
  plain, _ = forward(policy, inputs)
  recorded, _ = forward(policy, inputs, taps=policy_lib.Taps(True, True))
  np.testing.assert_allclose(recorded, plain, atol=1e-6)
  longer = inputs._replace(
    token_ids=np.pad(inputs.token_ids, (0, 168), constant_values=77),
    text_roles=np.pad(inputs.text_roles, (0, 168)),
  )
  np.testing.assert_allclose(forward(policy, longer)[0], plain, atol=1e-5)


def test_a_mixed_batch_equals_single_calls(policy):
  queries = [
    query(policy, label, text=task.instruction, trial=trial)
    for trial, label in enumerate(
      ["baseline", "prefill", "gen_no_text@1h2", "gen_no_image"]
    )
    for task in toy.Suite.tasks[:2]
  ]
  together = np.array(acting.Actor(policy, 3).act(queries))
  np.testing.assert_allclose(together, actor(policy).act(queries), atol=1e-5)
  assert len(np.unique(together.round(4), axis=0)) == len(queries)


def test_noise_is_pinned_and_every_part_of_the_moment_matters():
  moment = (0, "libero_10", 1, 2, 3)
  drawn = querying.noise(querying.noise_seed(*moment), (3,))
  # Stored runs can be extended only while these stay as they are.
  np.testing.assert_allclose(
    drawn, [-0.3835692, 0.5719537, 0.7374516], atol=1e-6
  )
  with jax.threefry_partitionable(False), jax.default_prng_impl("rbg"):
    np.testing.assert_array_equal(
      querying.noise(querying.noise_seed(*moment), (3,)), drawn
    )
  for index, other in enumerate((1, "libero_goal", 2, 1, 4)):
    changed = querying.noise_seed(*moment[:index], other, *moment[index + 1 :])
    assert (querying.noise(changed, (3,)) != drawn).all()


def test_bfloat16_is_close_and_really_half_the_size(checkpoint, policy):
  halved = toy.load_policy(checkpoint, dtype="bfloat16")
  assert 0 < np.abs(act(halved) - act(policy)).max() < 0.05
  assert halved.weights.language.gate_up.dtype.itemsize == 2
  assert halved.digest == policy.digest


def test_the_state_is_read_only_where_the_recipe_says(checkpoint, policy):
  def change(model):
    asked = query(model)
    moved = asked.replace(frame=asked.frame.replace(state=STATE + 0.5))
    first, second = actor(model).act([asked, moved])
    return second - first

  assert not change(policy).any()
  assert change(toy.load_policy(checkpoint, state_in_prompt=True)).any()
  shifted = change(toy.load_policy(checkpoint, extra_delta_transform=True))
  np.testing.assert_allclose(shifted, np.tile([0.5] * 6 + [0], (10, 1)))


def test_roles_of_a_prompt_that_spells_the_state(checkpoint):
  model = toy.load_policy(checkpoint, state_in_prompt=True)
  inputs = model.prepare(" öffne_the\ndrawer ", pictures(), STATE)
  pieces = sentencepiece.SentencePieceProcessor(
    str(checkpoint / "tokenizer.model")
  )

  def spelled(*roles):
    return pieces.decode(
      inputs.token_ids[np.isin(inputs.text_roles, roles)].tolist()
    )

  assert spelled(Role.INSTRUCTION).strip() == "öffne the drawer"
  assert spelled(Role.PROPRIO).split() == [
    "-1",
    "0",
    "51",
    "102",
    "153",
    "204",
    "255",
    "255",
  ]
  assert (
    "".join(spelled(Role.TEMPLATE, Role.NEWLINE).split())
    == "Task:,State:;Action:"
  )
  assert Role.PROPRIO in model.description.stack.text


def test_bad_observations_are_refused(policy):
  with pytest.raises(errors.UserError, match="reads 200"):
    policy.prepare("bowl " * 300, pictures(), STATE)
  with pytest.raises(errors.UserError, match="uint8"):
    policy.prepare("bowl", pictures() / 255, STATE)
  with pytest.raises(errors.UserError, match="state has shape"):
    policy.prepare("bowl", pictures(), STATE[:7])
