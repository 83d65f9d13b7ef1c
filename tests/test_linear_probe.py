"""`vlatrace linear_probe`: what it finds, and what it must not find."""

import contextlib
import pathlib
import shutil

import numpy as np
import pandas
import pytest

from tests import libero_files
from tests import toy
import vlatrace_jax as vt
from vlatrace_jax import env
from vlatrace_jax import task as task_lib
from vlatrace_jax.experiments import cli
from vlatrace_jax.probes.readouts import fitting
from vlatrace_jax.probes.readouts import probe as probe_lib
from vlatrace_jax.probes.readouts import scoring
from vlatrace_jax.probes.readouts import variables
from vlatrace_jax.report import page
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import study as study_lib

UserError = vt.errors.UserError

FIXTURE = pathlib.Path(__file__).parent / "fixtures/linear_probe_v1"
SITE = "prefix.resid_pre"


class PlantedSuite(toy.Suite):
  """The target's x is painted on the images. Nothing shows the hand."""

  tasks = (env.Task("a", "open the drawer"), env.Task("b", "turn on the stove"))
  max_steps = 15

  def trials(self, task):
    return 100

  def brief(self, task):
    return task_lib.TaskSpec(self.tasks[task].instruction, (), ("thing",))

  def scenery(self, task):
    return task_lib.SceneObjects({"thing": ["drawer", "stove"][task]})

  def check(self, task, brief):
    pass

  def open(self, tasks, *, physics, slots=None):
    return PlantedWorld(self, slots or 8)


class PlantedWorld(toy.World):
  def __init__(self, suite, slots):
    super().__init__(suite, slots)
    self._x, self._steps = np.zeros((2, slots))

  def reset(self, slot, task, trial):
    super().reset(slot, task, trial)
    self._x[slot] = np.random.default_rng([task, trial]).uniform(-1, 1)
    self._steps[slot] = 0

  def step(self, actions, counts):
    self._steps += counts
    return env.Progress(counts, *np.zeros((2, self.slots), bool))

  def observe(self, slots, cameras, *, masks=False):
    images = np.full((len(slots), len(cameras), 16, 16, 3), 90, np.uint8)
    images[..., 0] = (127 + 50 * self._x[list(slots)]).reshape(-1, 1, 1, 1)
    images[..., 1] = (90 + self._steps[list(slots)]).reshape(-1, 1, 1, 1)
    hand = self._hand[list(slots)]
    return env.Observation(images, np.pad(hand, [(0, 0), (0, 5)]))

  def inspect(self, slot):
    position = np.array([self._x[slot], 0, 0])
    return env.Inspection({"thing": position}, holding=self._steps[slot] >= 10)


def run(policy, folder, suite=None, trials=20, **options):
  study = study_lib.Study(
    output_dir=folder, checkpoint="toy", conditions=["baseline"], trials=trials
  )
  opened = opening.OpenedStudy(study, policy, [suite or PlantedSuite()])
  probe_lib.LinearProbe(**{"sites": [SITE], **options}).run(opened, [], None)
  return pandas.read_csv(folder / "read_outs.csv")


@pytest.fixture(scope="module")
def planted(policy, tmp_path_factory):
  folder = tmp_path_factory.mktemp("planted")
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(page, "_save_figure", lambda *_: [])
    return folder, run(policy, folder).set_index(["variable", "role", "layer"])


def test_a_planted_variable_is_found_where_it_was_put(planted):
  table = planted[1].sort_index()
  in_images = table.loc["target_position", "image"]
  assert (in_images["score"] > 0.95).all() and in_images["above_controls"].all()
  assert (in_images[["shuffled", "time_only"]] < 0.1).all(axis=None)
  # Before the first layer, words have not seen the images, nor images words.
  assert not table["above_controls"]["target_position", "instruction", 0]
  assert not table["above_controls"]["target_identity", "image", 0]
  assert table["above_controls"]["target_identity", "instruction", 0]
  assert table["accuracy"]["target_identity", "instruction", 0] == 1


def test_what_the_policy_cannot_know_stays_at_its_control(planted):
  """The hand is still in each episode, so a split by frame would find it."""
  hidden = planted[1].loc["hand_position"]
  assert len(hidden) == 6 and not hidden["above_controls"].any()
  assert (hidden["score"] < 0.05).all()
  assert (hidden["score"] - hidden["shuffled"]).max() < 0.1


def test_what_time_alone_explains_is_not_above_its_controls(planted):
  folder, table = planted
  holding = table.loc["holding"]
  assert holding["score"].max() > 0.5 and (holding["time_only"] > 0.99).all()
  assert not holding["above_controls"].any()
  report = (folder / "report.html").read_text()
  assert "failure is left out: it is the same in every frame" in report
  assert "No read-out of hand_position or holding is clearly above" in report


def test_a_direction_raises_its_read_out_by_one():
  rng = np.random.default_rng(0)
  for frames, width in [(60, 8), (30, 40)]:
    latent = rng.normal(size=(frames, 2))
    mixing = rng.normal(size=(2, width)) * np.geomspace(0.1, 10, width)
    states = np.float32(latent @ mixing + 3)
    (fit,) = fitting.fit(states[None], [latent], np.arange(frames) % 3)
    np.testing.assert_allclose(fit.predictions[0], latent, atol=0.02)
    moved = fit.directions[0] @ np.linalg.pinv(mixing)
    np.testing.assert_allclose(np.diag(moved), 1, atol=0.02)


def test_failure_is_read_only_while_all_of_a_tasks_episodes_run():
  lengths = np.repeat([10, 10, 10, 30, 30, 30], 3)
  seen = {
    "task": np.zeros(18, int),
    "trial": np.repeat(range(6), 3),
    "step": np.tile([0, 5, 10], 6),
    "episode_steps": lengths,
    "outcome": np.where(lengths == 30, "failure", "success"),
    "measured_state": np.zeros((18, 8)),
  }
  (failure,), notes = variables.find(seen, ["failure", "holding"])
  assert set(seen["step"][failure.scored]) == {0, 5}
  assert notes == ["holding is left out: the environment does not report it."]


def test_a_split_by_task_does_not_credit_knowing_the_task():
  tasks = np.repeat(range(6), 10)
  seen = {"task": tasks, "trial": np.tile(range(10), 6), "step": 0 * tasks}
  values = np.float64([3, -1, 2, -3, 1, -2])[tasks, None]
  variable = variables.Variable("v", ["v"], values, np.ones(60, bool))
  states = {scoring.Place("", "", "", 0): np.float32(np.eye(8)[tasks])}
  by_episode, by_task = (
    scoring.score(states, [variable], seen, split=split, seed=0).table.iloc[0]
    for split in scoring.SPLITS
  )
  assert by_episode["score"] > 0.99 and by_episode["above_controls"]
  assert by_task["score"] < 0.01 and not by_task["above_controls"]


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"variables": ["holdng"]}, "Did you mean 'holding'"),
    ({"sites": ["action.attention"]}, "Unknown site"),
    ({"roles": ["proprio"]}, "has no proprio tokens"),
    ({"split": "task"}, "needs 3 or more tasks, and there are 2"),
    ({"trials": 21}, "trials is 21 now and was 20"),
  ],
)
def test_bad_options_are_refused_before_any_episode(
  policy, planted, options, message
):
  suite = PlantedSuite()
  with pytest.raises(UserError, match=message):
    run(policy, planted[0], suite, **options)
  assert not suite.resets


def test_a_version_1_folder_gets_its_report(tmp_path, monkeypatch, capsys):
  monkeypatch.setattr(page, "_save_figure", lambda *_: [])
  folder = shutil.copytree(FIXTURE, tmp_path / "stored")
  assert cli.main(["report", str(folder)]) == 0
  assert "target_position is read best from" in capsys.readouterr().out


@pytest.mark.parametrize(
  "name",
  ["tabletop_goal", pytest.param("libero_goal", marks=libero_files.needed)],
)
def test_a_simulator_says_where_things_are(name):
  suite = vt.envs.load(name)
  with contextlib.closing(suite.open([0], physics="mujoco", slots=2)) as world:
    for slot in range(2):
      world.reset(slot, 0, slot)
    first, second = world.inspect(0), world.inspect(1)
  assert set(first.positions) == set(suite.scenery(0).things)
  assert not first.holding
  thing = "cube_1" if name == "tabletop_goal" else "akita_black_bowl_1"
  for trial, known in enumerate([first, second]):
    qpos = np.asarray(suite.start(0, trial).qpos)
    triples = np.lib.stride_tricks.sliding_window_view(qpos, 3)
    assert np.abs(triples - known.positions[thing]).max(axis=1).min() < 1e-6
  assert np.abs(first.positions[thing] - second.positions[thing]).max() > 1e-4
