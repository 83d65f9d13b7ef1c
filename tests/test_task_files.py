"""Users' own task files, and starts that are drawn from their regions."""

import contextlib
import shutil

import numpy as np
import pytest

from tests import libero_files
from tests import torch_files
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import file_suites
from vlatrace_jax.envs.libero import init_states

TASK = """(define (problem LIBERO_Tabletop_Manipulation)
  (:language put the milk on the plate)
  (:regions
    (left (:target main_table) (:ranges ((-0.1 -0.2 0.0 -0.1))))
    (right (:target main_table) (:ranges ((0.0 0.1 0.1 0.2)))))
  (:fixtures main_table - table)
  (:objects milk_1 - milk
    plate_1 - plate)
  (:init (On milk_1 main_table_left)
    (On plate_1 main_table_right))
  (:goal (And (On milk_1 plate_1)))
)
"""


def own(tmp_path, text=TASK):
  (tmp_path / "mine.bddl").write_text(text)
  suite = envs.load(tmp_path / "mine.bddl")
  suite.check_ready([0], ())
  return suite


@libero_files.needed
def test_a_users_task_runs_from_drawn_starts(tmp_path):
  suite = own(tmp_path)
  assert suite.tasks[0].instruction == "put the milk on the plate"
  assert "drawn from the task file's regions" in suite.caveats(0)[0]
  first, second = (suite.start(0, trial).qpos[9:11] for trial in (0, 1))
  assert (
    (first > (-0.1, -0.2)) & (first < (0, -0.1)) & (first != second)
  ).all()
  np.testing.assert_array_equal(own(tmp_path).start(0, 1).qpos[9:11], second)
  with contextlib.closing(suite.open([0], physics="mujoco", slots=1)) as world:
    world.reset(0, 0, 0)
    assert not any(
      map(np.any, world.step(np.zeros((1, 3, 7)), np.array([3]))[1:])
    )
  before = suite.fingerprint(0, 0)
  assert (
    own(tmp_path, TASK.replace("0.1 0.2", "0.1 0.3")).fingerprint(0, 0)
    != before
  )


@libero_files.needed
@pytest.mark.parametrize(
  ("old", "new", "line", "message"),
  [
    ("(:goal (And", "(:goal ((And", 1, "never closed"),
    ("table_right))", "table_right)", 9, "never closed"),
    ("- table)", "- table))", 6, "ends the file too early"),
    ("0.0 0.1 0.1 0.2", "0.0 0.1 0,1 0.2", 5, "is not 4 numbers"),
    ("(left (:target main_table)", "(left", 4, "has no :target"),
    ("(:init", "(:start", 9, "is expected"),
    ("- plate)", ")", 7, "plate_1 has no category"),
    ("- plate)", "- plat)", 8, "The asset plat is missing"),
    ("Tabletop_Man", "Desk_Man", 1, "Unknown problem"),
    ("table_right))", "table_rigth))", 10, "Did you mean 'main_table_right'"),
    ("(On plate_1 main_table_right)", "", 8, "plate_1 has no place"),
    ("(On milk_1 plate_1)", "(On milk_2 plate_1)", 11, "'milk_2'"),
    ("(On milk_1 plate_1)", "(Under milk_1 plate_1)", 11, "cannot be tested"),
    ("(On milk_1 plate_1)", "(Or (On milk_1 plate_1))", 11, "plain words"),
  ],
)
def test_a_malformed_task_file_is_refused_with_its_line(
  tmp_path, old, new, line, message
):
  with pytest.raises(errors.UserError, match=rf"line {line}\b.*{message}"):
    own(tmp_path, TASK.replace(old, new))


@libero_files.needed
@pytest.mark.parametrize(
  ("name", "task"),
  [("libero_spatial", 3), ("libero_spatial", 4), ("libero_10", 1)]
  + [
    pytest.param(name, task, marks=pytest.mark.slow)
    for name, task in [
      *(("libero_spatial", 5), ("libero_spatial", 7), ("libero_object", 3)),
      *(("libero_10", 5), ("libero_10", 8), ("libero_10", 9)),
    ]
  ],
)
def test_drawn_starts_are_like_liberos_own(tmp_path, name, task):
  suite = envs.load(name)
  drawn = envs.load(shutil.copy(suite.task_file(task), tmp_path))
  theirs = np.array([suite.start(task, trial).qpos for trial in range(50)])
  ours = drawn.start(0, 0).qpos
  end = 9 + 7 * len(suite._problem(task).objects)
  poses, usual = ours[9:end].reshape(-1, 7), theirs[:, 9:end].reshape(50, -1, 7)
  assert np.abs(poses - usual)[..., :2].max(axis=-1).min(axis=0).max() < 0.025
  assert np.abs(poses - usual)[..., 2].min(axis=0).max() < 0.01
  turned = np.abs((poses[:, 3:] * usual[..., 3:]).sum(axis=-1))
  assert turned.max(axis=0).min() > 0.99
  assert (np.abs(ours - theirs)[:, end:].min(axis=0) < 0.05).all()


def test_initial_states_may_be_a_tensor(tmp_path):
  rows = np.arange(12, dtype=np.float32).reshape(3, 4)
  torch_files.save(rows, tmp_path / "a.pruned_init")
  np.testing.assert_array_equal(
    init_states.read(tmp_path / "a.pruned_init"), rows
  )


def test_libero_cfs_65_tasks_are_labelled():
  labels = file_suites._labels()
  assert [len(it) for it in labels.values()] == [15, 15, 10, 10, 15]
  for row in (row for rows in labels.values() for row in rows):
    assert row["faithful"] not in row["biased"].split(";")
    words = row["faithful"].split()[1].removesuffix("s_1").split("_")
    assert set(words) & set(row["task"].split("_"))
  suite = envs.load("libero_cf_long")
  assert suite.tasks[3].instruction == "put the butter in the basket"
  assert suite.max_steps == 500
