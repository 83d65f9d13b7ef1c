"""The order in which a rollout draws, asks and steps. Nothing here is timed."""

import contextlib
import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from tests import toy
from vlatrace_jax import devices
from vlatrace_jax import envs
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import building
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import batching
from vlatrace_jax.runtime import rollout

BATCH = 2


class World(toy.World):
  """Notes what it is asked, and can draw while other slots step."""

  def __init__(self, suite, slots, log, in_parts):
    super().__init__(suite, slots)
    self._log, self.steps_in_parts = log, in_parts

  def observe_later(self, slots, cameras, *, masks):
    assert cameras == ("main", "wrist")
    self._log.append(("draw", len(slots)))
    seen = self.observe(slots, cameras, masks=masks)
    return lambda: self._log.append(("drawn", len(slots))) or seen

  def step(self, actions, counts):
    self._log.append(("step", np.count_nonzero(counts)))
    return super().step(actions, counts)


class Actor(acting.Actor):
  def start(self, queries):
    self.log.append(("ask", len(queries)))
    wait = super().start(queries)
    return lambda: self.log.append(("answered", len(queries))) or wait()


@pytest.fixture(scope="module")
def actor(policy):
  return Actor(policy, BATCH)


def play(actor, sizes, slots, *, in_parts=True, can_overlap=True):
  suite, log = toy.Suite(), []
  actor.log = log
  baseline = building.parse("baseline", actor.description.stack)

  @contextlib.contextmanager
  def opened():
    log.append(("open", 1))
    yield (
      World(suite, slots, log, in_parts)
      if can_overlap
      else suite.open([0], physics="", slots=slots)
    )
    log.append(("open", -1))

  trials = iter(range(sum(sizes)))
  scenes = [
    rollout.SceneEpisodes(
      suite,
      opened,
      lambda _, size=size: [
        rollout.Episode(baseline, 0, next(trials)) for _ in range(size)
      ],
      17,
    )
    for size in sizes
  ]
  rounds = rollout.run_scenes(actor, scenes, seed=0)
  ended = [
    (it.episode.trial, it.outcome, it.steps, *it.hand)
    for endings, _ in rounds
    for it in endings
  ]
  return sorted(ended), log


def counts(log, name):
  return [count for event, count in log if event == name]


def test_any_division_into_scenes_and_slots_plays_the_same_episodes(actor):
  expected, _ = play(actor, [14], 1, can_overlap=False)
  assert [trial for trial, *_ in expected] == list(range(14))
  rng = np.random.RandomState(0)
  for _ in range(12):
    sizes = np.diff([0, *sorted(rng.randint(15, size=3)), 14])
    in_parts, can_overlap = (rng.rand(2) < 0.7).tolist()
    found, log = play(
      actor,
      sizes,
      rng.randint(1, 10),
      in_parts=in_parts,
      can_overlap=can_overlap,
    )
    assert found == expected
    opened = np.cumsum(counts(log, "open"))
    assert opened.max() <= 1 + can_overlap and opened[-1] == 0


def test_physics_runs_while_the_renderer_and_the_policy_have_work(actor):
  _, log = play(actor, [60], 3 * BATCH)
  drawing = asking = 0
  hidden = []
  for event, _ in log:
    drawing += (event == "draw") - (event == "drawn")
    asking += (event == "ask") - (event == "answered")
    if event == "step":
      hidden.append(drawing > 0 and asking > 0)
  assert all(hidden[:-12])


def test_batches_stay_full_across_scenes(actor):
  _, log = play(actor, [7] * 8, 3 * BATCH + 1)
  assert set(counts(log, "ask")[:-6]) == {BATCH}


def test_an_engine_that_pays_for_idle_slots_steps_them_together(actor):
  _, log = play(actor, [30], 6, in_parts=False)
  assert set(counts(log, "step")[:-4]) == {6}
  assert set(counts(log, "ask")[:-6]) == {BATCH}


@pytest.mark.parametrize("seed", range(5))
def test_every_row_is_in_one_batch_and_on_its_replica(seed):
  rng = np.random.RandomState(seed)
  size, count = rng.randint(1, 5, size=2)
  rows = {i: (np.full(rng.randint(1, 3), i),) for i in range(23)}
  replicas = {i: rng.randint(count) for i in range(0, 23, 2)}
  seen = []
  for places, (batch,) in batching.batches(rows, size, count, replicas):
    assert len(batch) == size * count
    for place, row in enumerate(places):
      if row >= 0:
        assert (batch[place] == row).all()
        assert replicas.get(row, place // size) == place // size
        seen.append(row)
  assert sorted(seen) == list(rows)


@pytest.mark.parametrize(("given", "expected"), [(None, 4), (32, 32)])
def test_a_default_batch_shrinks_until_it_fits_the_device(
  policy, monkeypatch, given, expected
):
  monkeypatch.setattr(batching.jax, "default_backend", lambda: "gpu")
  monkeypatch.setattr(devices, "room", lambda: 5 * 4000)
  runner = batching.Runner(policy, given)
  program = runner.compile(lambda _, x: x * np.ones(1000, np.float32))
  rows = {row: (np.float32(row),) for row in range(9)}
  found = batching.fetch(runner.start(program, None, rows))
  assert runner.batch_size == expected
  assert [found[row][0] for row in rows] == list(rows)


def test_a_default_batch_shrinks_when_the_compiler_refuses_it(
  policy, monkeypatch
):
  monkeypatch.setattr(batching.jax, "default_backend", lambda: "tpu")

  @jax.jit
  def program(_, batch):
    if len(batch) > 8:
      raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of hbm.")
    return 2 * batch

  rows = {row: (np.float32(row),) for row in range(9)}
  runner = batching.Runner(policy, None)
  found = batching.fetch(runner.start(program, None, rows))
  assert runner.batch_size == 8
  assert found == {row: 2 * row for row in rows}
  with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
    batching.Runner(policy, 16).start(program, None, rows)


def test_a_call_that_blocks_leaves_the_caller_free(policy, monkeypatch):
  released, call = threading.Event(), jax.stages.Compiled.__call__

  def blocking(executable, *arguments):
    assert released.wait(60), "The caller waited for the call."
    return call(executable, *arguments)

  runner = batching.Runner(policy, 1)
  program = runner.compile(lambda _, value: value + 1)
  monkeypatch.setattr(jax.stages.Compiled, "__call__", blocking)
  calls = runner.start(program, None, {row: (row,) for row in range(3)})
  assert not released.is_set()
  released.set()
  assert batching.fetch(calls) == {0: 1, 1: 2, 2: 3}


def test_the_tabletop_opens_no_more_slots_than_a_sweep_needs(monkeypatch):
  monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
  suite = envs.load("tabletop_goal")
  slots = [suite.slots_for(count) for count in (1, 40, 64, 10**6, None)]
  assert slots == [1, 64, 64, 4096, 4096]


def test_python_callers_get_no_preallocation():
  script = (
    "import os; from vlatrace_jax import models; models.load(); "
    "assert os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] == 'false'"
  )
  variables = dict(os.environ)
  variables.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
  subprocess.run([sys.executable, "-c", script], env=variables, check=True)


def test_weights_are_split_over_the_fewest_devices_that_hold_them(monkeypatch):
  monkeypatch.setattr(devices.jax, "local_device_count", lambda: 6)
  monkeypatch.setattr(devices, "room", lambda: 10)
  assert [devices.weight_shards(it) for it in (10, 11, 25, 35)] == [1, 2, 3, 6]
  assert devices.fitting(4096, 3) == 2
  monkeypatch.setenv("VLATRACE_WEIGHT_SHARDS", "4")
  with pytest.raises(ValueError, match="one of 1, 2, 3, 6"):
    devices.weight_shards(1)


def test_small_models_stay_in_float32_but_for_an_older_folder(
  checkpoint, monkeypatch
):
  monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

  def dtype(policy, **stored):
    return policy_lib.resuming(policy, stored).description.settings["dtype"]

  assert dtype(toy.load_policy(checkpoint)) == "bfloat16"
  for name in ("pi05-tiny", "openvla-tiny"):
    small = models.load(name)
    assert dtype(small) == dtype(small, dtype="float32") == "float32"
    older = policy_lib.resuming(small, {"dtype": "bfloat16"})
    assert "bfloat16" in {
      str(leaf.dtype) for leaf in jax.tree.leaves(older.weights)
    }
    assert "dtype stays" in older.description.origins[policy_lib.KEPT_DEFAULTS]
    assert (
      dtype(models.load(name, dtype="float32"), dtype="bfloat16") == "float32"
    )
    assert dtype(models.load(name, dtype="bfloat16")) == "bfloat16"
