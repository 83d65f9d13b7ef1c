"""LIBERO's scripted expert, its demonstrations, and training on them."""

import contextlib
import json
import pathlib
import shutil

import jax
import numpy as np
import pytest

from tests import libero_files
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.envs.libero import demonstrations
from vlatrace_jax.envs.libero import expert as expert_lib
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments.training import libero_data
from vlatrace_jax.experiments.training import libero_losses
from vlatrace_jax.experiments.training import trainer
from vlatrace_jax.models.tiny import folder as tiny_folder

FIXTURE = pathlib.Path(__file__).parent / "fixtures/training_v2"
IN_CI = [("libero_object", 1), ("libero_goal", 4)]
EVERY_TASK = [
  pytest.param(
    name, task, marks=[] if (name, task) in IN_CI else pytest.mark.lengthy
  )
  for name, tasks in expert_lib.TASKS.items()
  for task in tasks
]


@pytest.fixture
def one_short_task(monkeypatch):
  monkeypatch.setattr(expert_lib, "TASKS", {"libero_object": (1,)})
  monkeypatch.setattr(demonstrations, "_MOST_REPLANS", 1)


@libero_files.needed
@pytest.mark.parametrize(("name", "task"), EVERY_TASK)
def test_the_expert_solves_standard_starts(name, task):
  suite, slots = envs.load(name), 2
  environment = suite.open([task], physics="mujoco", slots=slots)
  expert = expert_lib.Expert(
    suite.problem(task), environment.editor, suite.start(task, 0)
  )
  for slot in range(slots):
    environment.reset(slot, task, slot)
  solved = np.zeros(slots, bool)
  for _ in range(150):
    actions = [
      [expert.act(environment.snapshot(slot))] for slot in range(slots)
    ]
    solved |= environment.step(np.array(actions), (~solved).astype(int)).success
  assert solved.all()


@libero_files.needed
def test_training_starts_vary_more_than_the_evaluations_and_share_none():
  suite, task, rng = envs.load("libero_goal"), 8, np.random.default_rng(0)
  editor = suite.open([task], physics="mujoco", slots=1).editor
  drawn = np.array(
    [
      demonstrations.draw_start(suite, task, editor, rng).qpos
      for _ in range(12)
    ]
  )
  standard = np.array([suite.start(task, trial).qpos for trial in range(50)])
  bowl = editor.model.joint("akita_black_bowl_1_joint0").qposadr[0]
  for part in (slice(7), slice(bowl, bowl + 2)):
    spreads = [
      starts[:, part].std(axis=0).mean() for starts in (drawn, standard)
    ]
    assert spreads[0] > 1.3 * spreads[1]
  assert np.abs(drawn[:, None] - standard).max(axis=-1).min() > 0.01


@libero_files.needed
def test_keypoints_lie_on_their_objects_in_both_images():
  suite, task = envs.load("libero_object"), 6
  start = suite.start(task, 0)
  with contextlib.closing(suite.open([task], physics="mujoco", slots=1)) as sim:
    expert = expert_lib.Expert(suite.problem(task), sim.editor, start)
    sim.reset(0, task, 0)
    masks = sim.observe([0], demonstrations.CAMERAS, masks=True).masks[0]
    for camera, mask in zip(demonstrations.CAMERAS, masks, strict=True):
      checked = 0
      for name in suite.problem(task).objects:
        centre = start.qpos[sim.model.joint(f"{name}_joint0").qposadr[0] :][
          None, :3
        ]
        row, column = 256 * expert.project(start, centre, camera)[0]
        if "basket" not in name and 0 <= row < 200 and 0 <= column < 256:
          checked += sim.instances[mask[int(row), int(column)]] == name
      assert checked >= 2, camera


@pytest.mark.slow
@libero_files.needed
def test_c2_learns_from_the_expert_and_from_its_own_episodes(
  tmp_path, one_short_task, monkeypatch
):
  source = tiny_folder.find("pi05-tiny-libero/c1")
  shutil.copy(source / tiny_folder.TOKENIZER, tmp_path)
  settings = trainer.Settings(environment="libero", episodes=16)
  data = libero_data.Environment(settings, tmp_path).load("c2", source)
  assert data.dataset.images.shape == (16 + 7, 2, 64, 64, 3)
  assert data.card["actions"] == tiny_folder.Stage(source).card["actions"]
  # From the start, the expert heads forward and down with the gripper open.
  first_actions = data.dataset.actions[:, 0]
  assert (np.sign(first_actions[:, [0, 2, 6]]) == [1, -1, -1]).all()

  monkeypatch.delattr(demonstrations, "record")
  again = libero_data.Environment(settings, tmp_path).load("c2", source)
  jax.tree.map(np.testing.assert_array_equal, again.dataset, data.dataset)


def test_the_keypoint_loss_is_least_for_the_true_places():
  keypoints = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 2))
  centres = np.stack(np.divmod(np.arange(64), 8), axis=-1) + 0.5
  offsets = (8 * keypoints[:, None] - centres[:, None]).reshape(128, 3, 2)
  nearness = np.exp(-np.sum(offsets**2, axis=-1, keepdims=True))
  logits = (np.log(nearness / (1 - nearness)) + 3) / 2
  predicted = np.concatenate([logits, offsets], axis=-1)
  gradient = jax.grad(libero_losses._keypoint_loss)
  assert np.abs(gradient(predicted, keypoints)).max() < 1e-5
  assert np.abs(gradient(predicted, keypoints[..., ::-1])).max() > 1e-3


@pytest.mark.slow
@pytest.mark.lengthy
@libero_files.needed
def test_all_three_stages_train(tmp_path, one_short_task):
  line = "train --environment=libero --steps=1,1,1 --batch_size=2 --episodes=16"
  assert cli.main([*line.split(), f"--output_dir={tmp_path}"]) == 0
  description = models.load(tmp_path).description
  assert description.tasks == {"libero_object": (1,)}
  assert description.replan_steps == 5


@libero_files.needed
def test_a_stored_run_of_format_2_is_found_finished(tmp_path):
  folder = shutil.copytree(FIXTURE, tmp_path / "run")
  for stage in ("c0", "c1"):  # The fixture holds only the last.
    shutil.copytree(folder / "c2", folder / stage)
  steps = json.loads((folder / "training.json").read_text())["steps"]
  line = f"train --environment=libero --steps={','.join(map(str, steps))}"
  assert cli.main([*line.split(), f"--output_dir={folder}"]) == 0
  assert models.load(folder).digest == models.load(FIXTURE).digest
  assert models.load(folder).description.tasks["libero_goal"] == (1, 2, 4, 6, 8)


@pytest.mark.slow
@libero_files.needed
def test_the_shipped_policy_solves_the_tasks_that_it_learned(tmp_path):
  policy, suite = models.load("pi05-tiny-libero"), envs.load("libero_goal")
  results = sweep.run(
    policy,
    suite,
    conditions=["baseline"],
    trials=1,
    max_steps=120,
    output_dir=tmp_path,
    report=False,
  )
  assert sorted(results.episodes.task) == list(expert_lib.TASKS["libero_goal"])
  assert (results.episodes.outcome == "success").sum() >= 4


@pytest.mark.parametrize(
  ("settings", "message"),
  [
    ({"family": "openvla"}, "Only --family=pi05"),
    ({"planted_layer": 1}, "needs --environment=tabletop"),
    ({"checkpoint": "pi05-tiny"}, "add --environment=tabletop"),
    ({"checkpoint": "pi05-tiny-libero/c0", "stages": ("c2",)}, "cannot act"),
  ],
)
def test_what_cannot_be_trained_in_libero(tmp_path, settings, message):
  with pytest.raises(errors.UserError, match=message):
    trainer.train(trainer.Settings(environment="libero", **settings), tmp_path)
  assert not list(tmp_path.iterdir())
