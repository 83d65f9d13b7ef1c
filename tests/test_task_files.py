"""Users' own task files, and starts that are drawn from their regions."""

import contextlib
import dataclasses
import re
import shutil

import numpy as np
import pytest

from tests import libero_files
from tests import torch_files
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import bddl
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
    ("  (:goal", "(:init (On milk_1 plate_1)) (:goal", 11, "a second time"),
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


def succeeds(suite, lift=0.0):
  """Returns whether the goal holds once the first object has been raised."""
  start = suite.start(0, 0)
  qpos = start.qpos.copy()
  qpos[11] += lift
  with contextlib.closing(suite.open([0], physics="mujoco", slots=1)) as world:
    world.place(0, 0, dataclasses.replace(start, qpos=qpos))
    return world.step(np.zeros((1, 1, 7)), np.array([1])).success[0]


@libero_files.needed
def test_the_coffee_table(tmp_path):
  text = TASK.replace("Tabletop", "Coffee_Table")
  text = re.sub(r"main_table|\btable", "coffee_table", text)
  text = text.replace("(On milk_1 plate_1)", "(On milk_1 coffee_table_left)")
  suite = own(tmp_path, text)
  assert 0.42 < suite.start(0, 0).qpos[18] < 0.44  # The top is at 0.424 m.
  assert not succeeds(suite) and "under the table" in suite.caveats(0)[-1]


@libero_files.needed
@pytest.mark.parametrize(
  ("goal", "at_rest", "lifted"),
  [
    ("(Up milk_1) (True milk_1 plate_1) (PrintJointState milk_1)", False, True),
    ("(Up main_table_left)", False, False),
    ("(False milk_1)", False, False),
  ],
)
def test_liberos_other_predicates(tmp_path, goal, at_rest, lifted):
  suite = own(tmp_path, TASK.replace("(On milk_1 plate_1)", goal))
  assert (succeeds(suite), succeeds(suite, lift=0.15)) == (at_rest, lifted)


@libero_files.needed
def test_things_without_a_place_are_out_of_the_way(tmp_path):
  text = TASK.replace("- plate)", "- plate butter_1 - butter)")
  suite = own(tmp_path, text.replace("- table)", "- table rack - wine_rack)"))
  start = suite.start(0, 0)
  assert start.qpos[23] > 5 and start.fixture_pos[0, 2] < 0.1
  assert np.abs(start.qvel[9:]).max() < 0.01
  assert suite.caveats(0)[0].endswith("without butter_1")


@pytest.mark.parametrize(
  ("declared", "objects"),
  [
    ("plate_1 - plate plate_2 - plate", ["plate_1", "plate_2"]),
    # The original runs this one, and its initial states lack plate_2.
    ("plate_2 - plate plate_1 - plate", ["plate_1"]),
  ],
)
def test_a_category_on_two_lines(tmp_path, declared, objects):
  (tmp_path / "a.bddl").write_text(TASK.replace("plate_1 - plate", declared))
  assert list(bddl.read(tmp_path / "a.bddl").objects) == ["milk_1", *objects]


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
