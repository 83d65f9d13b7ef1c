"""What runs beside the thread that feeds the device, and that results agree."""

import dataclasses
import os
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

from tests import families
from tests import toy
from vlatrace_jax import devices
from vlatrace_jax import models
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import masking
from vlatrace_jax.plugins import policies as user_policies
from vlatrace_jax.plugins import suites as user_suites
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import batching
from vlatrace_jax.runtime import rollout
from vlatrace_jax.runtime import workers

MAIN = threading.main_thread()


@pytest.fixture(scope="module")
def actor(policy):
  return acting.Actor(policy, 2)


class World(toy.World):
  """Notes who steps it, and refuses to be changed or drawn meanwhile."""

  steps_in_parts = steps_on_any_thread = True

  def __init__(self, suite, slots):
    super().__init__(suite, slots)
    self.threads, self.stepping = set(), threading.Lock()

  def reset(self, *episode):
    assert not self.stepping.locked()
    super().reset(*episode)

  def observe(self, *given, **options):
    assert not self.stepping.locked()
    return super().observe(*given, **options)

  def step(self, actions, counts):
    self.threads.add(threading.current_thread())
    with self.stepping:
      threading.Event().wait(0.002)  # Lets the calling thread get ahead.
      return super().step(actions, counts)


def roll_out(actor, world, viewer=None):
  baseline = building.parse("baseline", actor.description.stack)
  episodes = [rollout.Episode(baseline, 0, n, viewer) for n in range(10)]
  rounds = rollout.run(
    actor, toy.Suite(), world, episodes, seed=0, max_steps=17
  )
  return sorted(
    (result.episode.trial, result.steps, result.actions.tobytes())
    for finished, _ in rounds
    for result in finished
  )


def test_stepping_on_another_thread_gives_the_same_episodes(actor):
  expected = roll_out(actor, toy.World(toy.Suite(), 1))
  for slots in (1, 4, 7):
    world = World(toy.Suite(), slots)
    assert roll_out(actor, world) == expected
    assert world.threads and MAIN not in world.threads


def test_filmed_and_wrapped_environments_step_on_the_calling_thread(actor):
  filmed, wrapped = World(toy.Suite(), 6), World(toy.Suite(), 6)
  roll_out(actor, filmed, viewer=lambda images: None)
  roll_out(actor, user_suites.UserEnvironment(wrapped))
  assert filmed.threads == wrapped.threads == {MAIN}


def test_an_error_in_a_step_reaches_the_caller(actor):
  def fail():
    raise OSError("The simulator has gone.")

  with pytest.raises(OSError, match="has gone"):
    roll_out(actor, World(toy.Suite(after_step=fail), 6))


def note_threads(monkeypatch, owner, method):
  threads, original = set(), getattr(owner, method)

  def noted(*arguments):
    threads.add(threading.current_thread())
    return original(*arguments)

  monkeypatch.setattr(owner, method, noted)
  return threads


def masked_queries(policy, label):
  rng = np.random.RandomState(0)
  return [
    families.query(policy, label, seed=seed).replace(
      scene=base.Scene(
        instances=("background", "gripper"),
        masks=rng.randint(2, size=(2, 32, 32)),
      )
    )
    for seed in range(5)
  ]


def test_workers_mask_and_resize_a_batch_as_it_is_done_alone(
  policy, actor, monkeypatch
):
  alone = [
    actor.act([one])[0] for one in masked_queries(policy, "gripper_mosaic")
  ]
  masks = note_threads(monkeypatch, masking.VisualMask, "on_frame")
  resizes = note_threads(monkeypatch, type(policy), "prepare")
  together = actor.act(masked_queries(policy, "gripper_mosaic"))
  np.testing.assert_array_equal(together, alone)
  assert masks and resizes and MAIN not in masks | resizes


def test_a_users_code_stays_on_the_calling_thread(policy, monkeypatch):
  @dataclasses.dataclass(frozen=True)
  class Negative(base.Intervention):
    def identity(self):
      return ()

    def on_frame(self, frame, scene):
      return frame.replace(images={k: ~v for k, v in frame.images.items()})

  class Wrapper:
    def __getattr__(self, name):
      return getattr(policy, name)

  edits = note_threads(monkeypatch, Negative, "on_frame")
  resizes = note_threads(monkeypatch, type(policy), "prepare")
  (negative,) = building.expand([Negative()], policy.description.stack)
  queries = masked_queries(policy, "baseline")
  actor = acting.Actor(user_policies.complete(Wrapper()), 2)
  actor.act([query.replace(condition=negative) for query in queries])
  assert edits == resizes == {MAIN}


@pytest.mark.parametrize("cores", [1, 2, 5, 16])
def test_workers_keep_the_order_of_results_and_of_errors(cores, monkeypatch):
  monkeypatch.setattr(workers, "_CORES", cores)
  for count in range(20):
    assert workers.map_in_order(str, range(count)) == [*map(str, range(count))]
  with pytest.raises(ValueError, match="first"):
    workers.map_in_order(int, ["1", "2", "first", "4", "5", "second"])


def test_a_small_models_calls_run_side_by_side(monkeypatch):
  pool = devices.futures.ThreadPoolExecutor(2)
  monkeypatch.setattr(devices, "_cores", pool)
  both, call = threading.Barrier(2, timeout=60), jax.stages.Compiled.__call__

  def meeting(executable, *arguments):
    both.wait()
    return call(executable, *arguments)

  runner = batching.Runner(models.load("pi05-tiny"), 1)
  program = runner.compile(lambda _, value: value + 1)
  monkeypatch.setattr(jax.stages.Compiled, "__call__", meeting)
  calls = runner.start(program, None, {row: (row,) for row in range(4)})
  assert batching.fetch(calls) == {0: 1, 1: 2, 2: 3, 3: 4}


_ACT = """
import hashlib, sys
from tests import families
from vlatrace_jax import models
from vlatrace_jax.runtime import acting
policy = models.load(sys.argv[1])
queries = [families.query(policy, "gen_no_text", seed=n) for n in range(20)]
chunks = acting.Actor(policy).normalized_actions(queries)
print(hashlib.sha256(chunks.tobytes()).hexdigest())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
  "name", ["pi05-tiny", pytest.param("openvla-tiny", marks=pytest.mark.lengthy)]
)
def test_a_small_models_actions_do_not_depend_on_the_cores(name):
  # XLA sizes its thread pools, and divides its work, by NPROC.
  one, many = (
    subprocess.check_output(
      [sys.executable, "-c", _ACT, name], env=os.environ | {"NPROC": cores}
    )
    for cores in ("1", "16")
  )
  assert len(one) > 64 and one == many
