"""What the families other than π0.5 promise, on tiny random checkpoints."""

import contextlib
import gc
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import transform

from tests import cases
from tests import families
from tests import libero_files
from tests import small_tokenizers
from tests import toy
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax import tokens
from vlatrace_jax.envs.libero import scene
from vlatrace_jax.experiments import cli
from vlatrace_jax.interventions import building
from vlatrace_jax.models.openvla import network
from vlatrace_jax.models.xvla import policy as xvla_policy
from vlatrace_jax.runtime import acting
from vlatrace_jax.storage import store

Role = tokens.Role


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
  root = tmp_path_factory.mktemp("families")
  return {name: write(root / name) for name, write in families.WRITERS.items()}


@pytest.fixture(scope="module", params=families.WRITERS)
def actor(request, folders):
  policy = models.load(folders[request.param])
  assert policy.description.family == request.param
  return acting.Actor(policy, 1), policy


def test_a_batch_of_mixed_prompts_and_knockouts_equals_single_runs(actor):
  alone, policy = actor
  queries = [
    families.query(policy, label, "put the bowl on the plate " * repeats, seed)
    for seed, (label, repeats) in enumerate(
      [
        ("baseline", 1),
        ("prefill", 4),
        ("gen_no_text@1", 2),
        ("gen_no_image", 1),
      ]
    )
  ]
  together = acting.Actor(policy, 3).act(queries)
  np.testing.assert_allclose(together, alone.act(queries), atol=1e-4)
  assert len({chunk.tobytes() for chunk in together}) == len(queries)


def test_cutting_every_path_removes_the_pictures_exactly(actor):
  alone, policy = actor
  blind = {
    "openvla": "prefill+gen_no_image",
    "openvla_oft": "prefill+gen_no_image+proprio:image",
    # Its action transformer mixes the context again, where no name reaches.
    "xvla": None,
    "smolvla": "prefill+gen_no_image+proprio:image",
  }[policy.description.family]
  for label in filter(None, ["baseline", "gen_no_image", blind]):
    chunks = alone.act(
      [families.query(policy, label, seed=seed) for seed in range(8)]
    )
    assert (np.ptp(chunks, axis=0).max() == 0) == (label == blind), label


def test_bfloat16_stays_close(folders):
  for name in ("openvla_oft", "xvla", "smolvla"):
    both = [
      models.load(folders[name], dtype=it) for it in ("float32", "bfloat16")
    ]
    exact, rough = (
      acting.Actor(it).act([families.query(it, "baseline")])[0] for it in both
    )
    assert 0 < np.abs(exact - rough)[:, :3].max() < 0.1
    assert both[0].digest == both[1].digest


def test_openvlas_prompt(folders):
  policy = models.load(folders["openvla"])
  ids, roles = policy.tokenize("Open the DRAWER")
  pieces = policy._tokenizer._pieces
  real = ids[roles != Role.PADDING].tolist()
  assert real[0] == 1 and pieces.id_to_piece(real[-1]) == "▁"
  assert pieces.decode(real[:-1]) == (
    "In: What action should the robot take to open the drawer?\nOut:"
  )
  words = ids[roles == Role.INSTRUCTION].tolist()
  assert pieces.decode(words) == "open the drawer"
  assert (roles[0], roles[len(real) - 1]) == (Role.BOS, Role.NEWLINE)


def test_openvlas_tokens_and_values():
  config = network.Config(families.PRISMATIC, 32_000)
  edges = np.linspace(-1, 1, 256)
  middles = (edges[1:] + edges[:-1]) / 2
  ids = jnp.array([31_999, 31_872, 31_745, 31_744, 13, 32_010])
  expected = middles[[0, 127, 254, 254, 254, 0]]
  np.testing.assert_allclose(
    network.to_values(config, ids), expected, atol=1e-6
  )
  np.testing.assert_array_equal(
    network.to_ids(config, jnp.asarray(middles)), 31_999 - np.arange(255)
  )
  # The original stops at an end token, and then reads the prompt's last ids.
  ended = network._as_generated(
    jnp.arange(10, 17), jnp.array([7, 8, 2, 9, 2, 9, 9])
  )
  assert ended.tolist() == [13, 14, 15, 16, 7, 8, 2]


def test_a_broken_network_gives_no_action(folders):
  policy = models.load(folders["openvla"])
  policy.weights.head[...] = policy.weights.head[...].at[5].set(jnp.nan)
  assert np.isnan(
    acting.Actor(policy).act([families.query(policy, "baseline")])
  ).all()


def test_a_window_counts_the_layers_of_its_own_stack(folders):
  stack = models.load(folders["xvla"]).description.stack
  swept = building.expand(
    ["prefill", "gen_no_image", "prefill+gen_no_text"], stack, [1]
  )
  assert [it.label.partition("@")[2] for it in swept] == [
    f"{layer}w1" for depth in (2, 3, 2) for layer in range(depth)
  ]
  assert len({it.knockout.digest() for it in swept}) == len(swept)
  with pytest.raises(errors.UserError, match="from 0 to 1"):
    building.parse("prefill@2", stack)


def test_a_tokenizer_beyond_the_vocabulary_is_refused(folders, tmp_path):
  for name, tokenizer in [
    ("openvla", small_tokenizers.llama(tmp_path, 600)),
    ("xvla", small_tokenizers.bart(tmp_path, 520)),
  ]:
    with pytest.raises(
      errors.UserError, match=r"has \d+ pieces and the checkpoint"
    ):
      models.load(folders[name], tokenizer=tokenizer)


def test_the_choice_of_statistics(folders, tmp_path):
  stored = json.loads(
    (folders["openvla"] / "dataset_statistics.json").read_text()
  )
  (bounds,) = stored.values()

  def key(keys, suite, **options):
    (tmp_path / "s.json").write_text(json.dumps(dict.fromkeys(keys, bounds)))
    policy = models.load(
      folders["openvla"], norm_stats=tmp_path / "s.json", **options
    )
    return policy.for_suite(suite).description.suite_settings["unnorm_key"]

  assert (
    key(["libero_10_no_noops", "libero_goal"], "libero_goal") == "libero_goal"
  )
  assert key(["libero_10_no_noops", "a"], "libero_10") == "libero_10_no_noops"
  assert key(["mine"], "libero_10") == "mine"
  assert key(["libero_10", "a"], "libero_10", unnorm_key="a") == "a"
  for keys in (["libero_goal_no_noops"], ["a", "b"]):
    with pytest.raises(errors.UserError, match=f"libero_10.*{', '.join(keys)}"):
      key(keys, "libero_10")
  with pytest.raises(errors.UserError, match=r"unnorm_key 'c'.*a, b"):
    key(["a", "b"], "libero_10", unnorm_key="c")


def test_a_checkpoint_for_each_suite(tmp_path, caplog):
  for seed, name in enumerate(["goal", "10"]):
    families.write_openvla(tmp_path / f"libero-{name}", f"libero_{name}", seed)
  held = []
  suites = [
    toy.Suite(name, after_step=lambda: held.append(len(jax.live_arrays())))
    for name in ("libero_goal", "libero_10")
  ]

  def run(checkpoint, suites, folder, **options):
    return sweep.run(
      *(models.load(checkpoint), suites),
      **{"conditions": ["baseline"], "tasks": [0], "trials": 1, **options},
      output_dir=tmp_path / folder,
    ).episodes

  gc.collect()  # Earlier tests' arrays would otherwise be freed midway.
  both = run(f"{tmp_path}/{{suite}}", suites, "both", seed=1)
  assert max(held) - min(held) < 20  # A network has over 60 arrays.
  assert "seed changes nothing" in caplog.text
  alone = run(tmp_path / "libero-10", suites[1], "alone")
  assert both["hand_x"][0] == alone["hand_x"][0] != both["hand_x"][1]
  stored = store.read(tmp_path / "both").manifest.suites
  assert stored["libero_10"]["unnorm_key"] == "libero_10"

  shutil.rmtree(tmp_path / "libero-10")
  families.write_openvla(tmp_path / "libero-10", "libero_10", seed=5)
  with pytest.raises(errors.UserError, match=r"of libero_10 .* checkpoint is"):
    run(f"{tmp_path}/libero-{{suite}}", suites, "both", seed=1, trials=2)
  assert (
    len(sweep.read(tmp_path / "both").episodes.query("suite == 'libero_10'"))
    == 1
  )


def test_absolute_actions_are_refused_on_the_tabletop(folders, tmp_path):
  with pytest.raises(errors.UserError, match="absolute poses"):
    sweep.run(
      *(models.load(folders["xvla"]), envs.load("tabletop_goal")),
      conditions=["baseline"],
      output_dir=tmp_path,
    )


@libero_files.needed
@pytest.mark.parametrize("name", ["openvla", "openvla_oft", "xvla"])
def test_a_close_command_narrows_the_fingers(folders, name):
  policy, suite = models.load(folders[name]), envs.load("libero_spatial")
  if policy.description.absolute_actions:
    suite = suite.with_absolute_actions()
  with contextlib.closing(suite.open([0], physics="mujoco", slots=2)) as world:
    for slot in range(2):
      world.reset(slot, 0, 0)
    (state,) = world.observe([0], ()).state
    chunk = np.zeros((2, 7))
    chunk[:, 6] = 0, 1  # Closed, and open.
    if name == "xvla":
      inputs = policy.prepare("", np.zeros((2, 8, 8, 3), np.uint8), state)
      chunk = np.stack([inputs.state] * 2)
      chunk[:, 9] = 1, 0
    actions = policy.to_env(chunk, state)
    world.step(np.repeat(actions[:, None], 8, axis=1), np.full(2, 8))
    closed, opened = world.observe([0, 1], ()).state
  assert closed[6] < state[6] - 0.02 and opened[6] > state[6] - 0.002
  # X-VLA, told to go where it believes that it is, stays there.
  np.testing.assert_allclose(opened[:6], state[:6], atol=0.005)


@libero_files.needed
@pytest.mark.parametrize("physics", libero_files.ENGINES_BUT_LENGTHY_WARP)
def test_the_absolute_controller_reaches_a_pose(physics):
  suite = envs.load("libero_goal").with_absolute_actions()
  with contextlib.closing(suite.open([0], physics=physics, slots=1)) as world:
    world.reset(0, 0, 0)
    (state,) = world.observe([0], ()).state
    site = world._arm_data.site(scene.GRIP_SITE).xmat.reshape(3, 3).copy()
    hand = transform.Rotation.from_rotvec(state[3:6]).as_matrix()
    np.testing.assert_allclose(hand @ xvla_policy.HAND_TO_SITE, site, atol=5e-3)
    turn = transform.Rotation.from_rotvec([0, 0, 0.3]).as_matrix() @ site
    position = state[:3] + np.array([0.06, -0.08, -0.03])
    action = [*position, *transform.Rotation.from_matrix(turn).as_rotvec(), -1]
    world.step(np.tile(action, (1, 30, 1)), np.full(1, 30))
    np.testing.assert_allclose(
      world.observe([0], ()).state[0, :3], position, atol=0.004
    )
    reached = world._arm_data.site(scene.GRIP_SITE).xmat.reshape(3, 3)
  np.testing.assert_allclose(reached, turn, atol=0.02)


@libero_files.needed
@pytest.mark.slow
@pytest.mark.parametrize("name", cases.lengthy_but(["xvla"], families.WRITERS))
def test_the_command_sweeps_a_libero_task(folders, name, tmp_path):
  line = (
    f"knockout --checkpoint={folders[name]} --suite=libero_spatial --tasks=0 "
    "--trials=1 --max_steps=2 --conditions=baseline,prefill+gen_no_image "
    f"--output_dir={tmp_path}"
  )
  assert cli.main(line.split()) == 0
  episodes = sweep.read(tmp_path).episodes
  assert episodes["outcome"].tolist() == ["failure"] * 2
  assert episodes["hand_x"].is_unique
  env_seed = store.read(tmp_path).manifest.suites["libero_spatial"]["env_seed"]
  assert env_seed == (0 if name.startswith("openvla") else 7)
