"""The built-in models on the tabletop: what they do, and how they are run."""

import json
import pathlib
import shutil

import imageio_ffmpeg
import jax
import numpy as np
import pytest

from tests import cases
from tests import families
from vlatrace_jax import devices
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import observations
from vlatrace_jax import stats
from vlatrace_jax import sweep
from vlatrace_jax.envs.tabletop import blocks
from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.experiments import cli
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import batching
from vlatrace_jax.runtime.rollout import pipeline

PLANTED = pathlib.Path(__file__).parent / "fixtures/training_v1/c2"
PLANTED_LAYER = 3
OF_THE_TABLETOP = ("pi05-tiny", "openvla-tiny")


@pytest.fixture(scope="module")
def pi05():
  return models.load()


def run(policy, folder, suites=("tabletop_goal",), **options):
  options = {"conditions": ["baseline"], "trials": 2, **options}
  suites = [envs.load(name) for name in suites]
  return sweep.run(policy, suites, output_dir=folder, **options)


def pooled(results):
  """Returns each condition's successes and episodes, over all suites."""
  assert not results.summary["errors"].any()
  totals = results.summary.groupby("condition")[["successes", "episodes"]].sum()
  return {
    row.Index: (row.successes, row.episodes) for row in totals.itertuples()
  }


def rates(results):
  return {
    label: won / played for label, (won, played) in pooled(results).items()
  }


def test_what_is_shipped():
  files = [it for it in tiny_folder.SHIPPED.rglob("*") if it.is_file()]
  assert sum(file.stat().st_size for file in files) < 15e6
  for name in tiny_folder.BUILT_IN:
    stages = [models.load(f"{name}/{stage}") for stage in tiny_folder.STAGES]
    assert [it.description.acts for it in stages] == [False, True, True]
    assert len({it.digest for it in stages}) == 3
    assert models.load(name).digest == stages[-1].digest
  for name in OF_THE_TABLETOP:
    assert models.load(name).description.stack.depth >= 6
    assert models.load(name).description.suites == catalog.FINE_TUNING
  of_libero = [file for file in files if "pi05-tiny-libero" in file.parts]
  assert sum(file.stat().st_size for file in of_libero) < 8e6


@pytest.mark.parametrize(
  "name", cases.lengthy_but(["pi05-tiny"], OF_THE_TABLETOP)
)
def test_on_the_device_it_acts_as_on_the_host(name):
  policy = models.load(name)
  actor, cameras = acting.Actor(policy), policy.description.cameras
  suite = envs.load("tabletop_long")
  world, slots = suite.open([0], physics="mujoco"), [5, 0, 77]
  for task, slot in enumerate(slots):
    world.reset(slot, task, 0)
  seen = world.observe(slots, cameras)
  queries = [
    families.query_of(
      policy,
      f"gen_no_text@{row}",
      # The last is of another length.
      text=suite.tasks[row].instruction * (1 + 2 * (row == 2)),
      images=seen.images[row],
      state=seen.state[row],
      seed=(0, "", row, 0, 0),
    )
    for row in range(3)
  ]
  on_device = {
    slot: query.replace(frame=query.frame.replace(images={}))
    for slot, query in zip(slots, queries, strict=True)
  }
  direct = np.asarray(
    actor.start_on_device(on_device, world.look(slots, cameras))()
  )
  np.testing.assert_allclose(direct[slots], actor.act(queries), atol=1e-5)
  assert not np.delete(direct, slots, axis=0).any()


def test_a_replan_interval_on_mjx_needs_nothing_from_the_device(
  pi05, monkeypatch
):
  """Traced arrays have no values, so any transfer to the host would raise."""
  # Neither another thread nor a compiled executable can take traced arrays.
  for name in ("launch", "launch_on_a_core"):
    monkeypatch.setattr(
      devices, name, lambda function, *given: lambda: function(*given)
    )
  monkeypatch.setattr(
    batching.Runner, "_compile_to_fit", lambda _, program, *shapes: program
  )
  actor, suite = acting.Actor(pi05), envs.load("tabletop_goal")
  world = suite.open([0], physics="mjx", slots=52)
  query = families.query(pi05).replace(frame=observations.Frame("lift", {}))
  _ = pi05.weights

  def interval(state):
    world._state = state
    world.reset(3, 0, 0)
    images = world.look(range(52), pi05.description.cameras)
    chunks = actor.start_on_device(dict.fromkeys(range(52), query), images)()
    return world.start_steps(chunks, np.full(52, 4))

  assert jax.eval_shape(interval, world.state).success.shape == (52,)


def test_stepping_on_the_host_queues_nothing_behind_the_next_policy_call(
  pi05, monkeypatch, tmp_path
):
  """Work on a device would have to send it a mask or an index."""
  execute, stepped = pipeline._Pipeline._start_stepping, []

  def guarded(self, group, wait):
    stepped.append(group[0].owner.on_device)
    with jax.transfer_guard_host_to_device("disallow"):
      return execute(self, group, wait)

  monkeypatch.setattr(pipeline._Pipeline, "_start_stepping", guarded)
  run(pi05, tmp_path, physics="mujoco", max_steps=8, report=False)
  assert set(stepped) == {True}


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_mapping_over_the_wanted_slots(backend, monkeypatch):
  monkeypatch.setattr(jax, "default_backend", lambda: backend)
  rng = np.random.RandomState(0)
  mapped = jax.jit(lambda *it: blocks.map_wanted(lambda x: (x.sum(), -x), *it))
  for share in (0, 0.1, 0.5, 1):
    wanted, x = rng.rand(21) < share, rng.randint(9, size=(21, 3))
    total, negated = mapped(wanted, x)
    np.testing.assert_array_equal(total[wanted], x.sum(axis=1)[wanted])
    np.testing.assert_array_equal(negated[wanted], -x[wanted])


@pytest.mark.lengthy
def test_batch_size_and_filming_change_nothing_and_the_seed_moves_the_starts(
  pi05, tmp_path
):
  usual = run(pi05, tmp_path / "usual").episodes
  few = run(pi05, tmp_path / "few", batch_size=3, videos=1).episodes
  assert usual.equals(few)
  (video,) = (tmp_path / "few/videos").iterdir()
  assert next(imageio_ffmpeg.read_frames(str(video)))["size"] == (640, 320)
  other = run(pi05, tmp_path / "other", seed=1).episodes
  assert not set(other["start"]) & set(usual["start"])


def test_a_non_finite_action_on_the_device_is_an_error(tmp_path):
  policy = models.load()
  policy.weights.action_out.bias[...] *= np.nan
  results = run(policy, tmp_path)
  assert set(results.episodes["error"]) == {"non-finite action"}
  assert set(results.episodes["steps"]) == {0}


def test_the_command_needs_no_flags(tmp_path, monkeypatch, capsys):
  monkeypatch.chdir(tmp_path)
  line = "knockout --trials=1 --tasks=0 --conditions=baseline"
  assert cli.main(line.split()) == 0
  assert "Checkpoint: pi05-tiny/c2" in capsys.readouterr().err
  summary = sweep.read("runs/knockout").summary
  assert tuple(summary["suite"]) == catalog.FINE_TUNING


@pytest.mark.slow
def test_the_default_model_succeeds(pi05, tmp_path):
  results = run(pi05, tmp_path, catalog.FINE_TUNING, trials=20, report=False)
  assert rates(results)["baseline"] >= 0.85


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.parametrize(
  ("name", "least"), [("pi05-tiny", 0.85), ("openvla-tiny", 0.6)]
)
def test_it_succeeds_on_both_engines_but_not_blind(name, least, tmp_path):
  policy, everywhere = models.load(name), catalog.FINE_TUNING
  counts = [
    pooled(run(policy, tmp_path / it, everywhere, trials=20, physics=it))[
      "baseline"
    ]
    for it in ("mjx", "mujoco")
  ]
  (won, played), (low, high) = counts[0], stats.wilson(*counts[1])
  assert played == 400 and won / played >= least
  assert low <= won / played <= high
  blind = run(
    *(policy, tmp_path / "blind", everywhere),
    conditions=["prefill+gen_no_image"],
    trials=5,
  )
  assert rates(blind)["prefill+gen_no_image"] < 0.15


def test_it_listens(pi05, tmp_path):
  deaf = "prefill+gen_no_text"
  found = rates(run(pi05, tmp_path, conditions=["baseline", deaf], trials=10))
  assert found[deaf] < found["baseline"] / 2


def test_a_single_layer_sweep_finds_the_planted_layer(tmp_path):
  policy = models.load(PLANTED)
  reading = np.abs(policy.weights.expert.out[...]).max(axis=(1, 2, 3)) > 0
  assert np.flatnonzero(reading).tolist() == [PLANTED_LAYER]
  results = run(
    policy,
    tmp_path,
    conditions=["baseline", "gen_no_image"],
    windows=[1],
    trials=8,
  )
  summary = results.summary.set_index("condition")
  marked = summary[summary["ci_high"] < summary["ci_low"]["baseline"]]
  assert list(marked.index) == [f"gen_no_image@{PLANTED_LAYER}w1"]
  # Elsewhere nothing changes, whichever row of a batch an episode gets.
  others = results.episodes[results.episodes["condition"] != marked.index[0]]
  assert (others.groupby(["task", "trial"])["hand_x"].nunique() == 1).all()


@pytest.mark.parametrize(
  ("file", "content", "message"),
  [
    (tiny_folder.WEIGHTS, b"cut", "is damaged"),
    (tiny_folder.TOKENIZER, b"cut", "not a SentencePiece model"),
    (tiny_folder.CARD, b"[]", "is damaged"),
    (tiny_folder.CARD, json.dumps({"format_version": 3}).encode(), "Upgrade"),
  ],
)
def test_a_damaged_stage_is_named(tmp_path, file, content, message):
  shutil.copytree(PLANTED, tmp_path / "c2")
  (tmp_path / "c2" / file).write_bytes(content)
  with pytest.raises(errors.UserError, match=message):
    models.load(tmp_path)


def test_a_folder_never_passes_for_a_built_in_model(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  shutil.copytree(PLANTED, "pi05-tiny")
  with pytest.raises(
    errors.UserError, match="both a built-in model and a path"
  ):
    models.load("pi05-tiny")
  assert models.load("./pi05-tiny").digest == models.load(PLANTED).digest
