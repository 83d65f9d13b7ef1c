"""LIBERO-Plus and LIBERO-PRO, in small copies made of LIBERO's own files.

test_real_forks.py compares the real ones with their own code.
"""

import contextlib
import json
import re
import shutil

import numpy as np
import pandas
import pytest

from tests import libero_files
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.libero import settling
from vlatrace_jax.envs.libero.plus import noise
from vlatrace_jax.experiments import cli

pytestmark = libero_files.needed

BASE_TASK = 8
NAME = catalog.tasks("libero_goal")[BASE_TASK].name
PLAIN = "put the bowl on the plate"
REWORDED = "Set the dark dish on the flat one"
VARIANTS = [
  ("Camera Viewpoints", "_view_30_15_100_0_0_initstate_0"),
  ("Camera Viewpoints", "_view_0_0_150_0_0_initstate_0"),
  ("Camera Viewpoints", "_view_0_0_100_6_354_initstate_0"),
  ("Robot Initial States", "_view_0_0_100_0_0_initstate_450"),
  ("Language Instructions", "_language_1_view_0_0_100_0_0_initstate_0"),
  ("Sensor Noise", "_view_0_0_100_0_0_initstate_0_noise_35"),
  ("Light Conditions", "_light_1"),
]
ORBIT, FAR, AIMED, ROBOT, LANGUAGE, NOISE, LIGHT = range(len(VARIANTS))


def write(file, text):
  file.parent.mkdir(parents=True, exist_ok=True)
  file.write_text(text)


def reworded(text):
  return re.sub(r"\(:language [^)]*\)", f"(:language {REWORDED})", text)


@pytest.fixture(scope="module")
def base():
  return envs.load("libero_goal")


@pytest.fixture(scope="module")
def root(base, tmp_path_factory):
  """Serves as a copy of both."""
  root, text = (
    tmp_path_factory.mktemp("fork"),
    base.task_file(BASE_TASK).read_text(),
  )
  tasks, states = root / "bddl_files", root / "init_files"
  write(tasks / f"libero_goal/{NAME}.bddl", text)
  write(tasks / f"libero_goal/{NAME}_language_1.bddl", reworded(text))
  write(
    tasks / f"libero_goal/{NAME}_light_1.bddl",
    text.replace("LIBERO_Tabletop_Manipulation", "LIBERO_Tabletop_Dusk"),
  )
  (states / "libero_goal").mkdir(parents=True)
  shutil.copy(base.init_file(BASE_TASK), states / "libero_goal")
  listed = [
    {"id": number, "name": NAME + ending, "category": category}
    for number, (category, ending) in enumerate(VARIANTS, start=1)
  ]
  write(
    root / "benchmark/task_classification.json",
    json.dumps({"libero_goal": listed}),
  )
  for change in ("lan", "swap"):
    write(tasks / f"libero_goal_{change}/{NAME}.bddl", reworded(text))
    (states / f"libero_goal_{change}").mkdir()
    np.savez(
      states / f"libero_goal_{change}/{NAME}.pruned_init.npz",
      states=base.initial_states(BASE_TASK)[:3],
    )
  return root


def plus(root, **options):
  return envs.load("libero_plus_goal", libero_plus_root=root, **options)


def test_prompts_are_the_intended_ones_unless_the_published_are_asked_for(root):
  def told(name, task, **options):
    roots = {"libero_plus_root": root, "libero_pro_root": root}
    return envs.load(name, **roots, **options).tasks[task].instruction

  published = {"prompts": "published"}
  assert told("libero_plus_goal", FAR) == PLAIN
  assert told("libero_plus_goal", FAR, **published) == (
    f"{PLAIN} view 0 0 150 0 0 initstate 0"
  )
  assert told("libero_plus_goal", LANGUAGE).lower() == REWORDED.lower()
  assert told("libero_pro_goal_lan", BASE_TASK).lower() == REWORDED.lower()
  assert told("libero_pro_goal_lan", BASE_TASK, **published) == PLAIN
  assert told("libero_pro_goal_swap", BASE_TASK) == PLAIN


def test_a_larger_sample_only_adds_variants_and_its_seed_matters(root):
  def sample(size, seed):
    options = {"plus_sample": size, "plus_seed": seed}
    return set(plus(root, plus_categories=["camera"], **options).chosen)

  for seed in range(5):
    assert sample(1, seed) < sample(2, seed) < sample(9, seed) == {0, 1, 2}
  assert len({min(sample(1, seed)) for seed in range(9)}) > 1


def test_variants_share_a_scene_and_change_only_what_they_name(root, base):
  suite = plus(root)
  assert suite.group_by_scene(suite.present) == [list(range(LIGHT))]
  assert settling.record(suite, tasks=[ORBIT, LANGUAGE, NOISE]) == []
  assert not suite.caveats(ORBIT) and "settle" in suite.caveats(ROBOT)[0]
  # The values are those of LIBERO-Plus's own code.
  np.testing.assert_allclose(
    suite._setup(FAR).look.camera_poses["agentview"][0],
    [0.9879, 0, 2.0155],
    atol=2e-4,
  )
  opened = suite.open(suite.present, physics="mujoco", slots=LIGHT)
  with contextlib.closing(opened) as env:
    for task in suite.present:
      env.reset(task, task, 0)
    images = env.observe(suite.present, ["main", "wrist"]).images
    is_as_base = (env.qpos == base.start(BASE_TASK, 0).qpos).all(axis=1)
  assert is_as_base.tolist() == [task != ROBOT for task in suite.present]
  differs = (images != images[LANGUAGE]).any(axis=(2, 3, 4)).tolist()
  for task in (ORBIT, FAR, AIMED, NOISE):
    assert differs[task] == [True, False]


def test_the_arm_rests_at_a_robot_variants_posture(root):
  suite = plus(root)
  opened = suite.open([LANGUAGE, ROBOT], physics="mujoco", slots=2)
  with contextlib.closing(opened) as env:
    for slot, task in enumerate([LANGUAGE, ROBOT]):
      env.place(slot, task, suite.start(LANGUAGE, 0))
    env.step(np.zeros((2, 10, 7)), np.array([10, 10]))
    away = np.linalg.norm(
      env.qpos[:, :7] - suite.variants[ROBOT].posture, axis=1
    )
  assert away[1] < away[0] - 0.005


@pytest.mark.parametrize("first", [1, 11, 21, 31, 41])
def test_each_noise_grows_with_its_severity_and_repeats(first):
  rows, columns = np.mgrid[:256, :256]
  squares = np.uint8(40 + 170 * ((rows // 32 + columns // 32) % 2))
  image = np.stack([squares] * 3, axis=-1)
  least, most, again = (
    noise.apply(image, number, np.random.RandomState(0)).astype(int)
    for number in (first, first + 9, first + 9)
  )
  assert 0 < np.abs(least - image).mean() < np.abs(most - image).mean()
  np.testing.assert_array_equal(most, again)


@pytest.mark.slow
def test_a_run_counts_what_is_missing_and_keeps_its_prompts(
  root, tmp_path, capsys
):
  line = [
    "eval",
    "--checkpoint=pi05-tiny-libero",
    "--suite=libero_plus_goal,libero_pro_goal_lan",
    f"--libero_plus_root={root}",
    f"--libero_pro_root={root}",
    "--plus_sample=1",
    "--max_steps=2",
    f"--output_dir={tmp_path}",
  ]
  assert cli.main(line) == 0
  printed = capsys.readouterr().out
  assert (
    "LIBERO-Plus, baseline, with the intended prompts: camera 0 of 1" in printed
  )
  missing = pandas.read_csv(tmp_path / "missing_tasks.csv")
  assert missing.groupby("benchmark").size().tolist() == [9, 1]
  assert "libero_tabletop_dusk is missing" in missing["reason"].str.cat()
  table = pandas.read_csv(tmp_path / "tables/libero_plus.csv", index_col=0)
  assert table.loc["light", "tasks missing"] == 1
  assert table.loc["camera", "OpenVLA"] == "0.8%"
  assert cli.main([*line, "--prompts=published"]) == 2
  assert "--prompts" in capsys.readouterr().err


def test_a_named_task_that_lacks_files_is_refused(root):
  with pytest.raises(errors.UserError, match=f"task {LIGHT} cannot be run"):
    plus(root).check_ready([LIGHT], cameras=())


@pytest.mark.parametrize(
  ("flags", "message"),
  [
    ("--suite=libero_plus_goal --plus_categories=cameras", "camera"),
    ("--suite=libero_plus_goal --plus_sample=0", "--plus_sample"),
    ("--suite=libero_plus_goal --plus_sample=1 --tasks=0", "--tasks replaces"),
    ("--suite=libero_plus_goal --trials=2", "Use 1 or fewer"),
    ("--suite=libero_plus_goal --prompts=mine", "intended"),
    ("--suite=libero_plus_10", "does not list"),
    ("--suite=libero_pro_goal_lan", "--libero_pro_root"),
    ("--suite=libero_goal --plus_sample=1", "needs a suite of LIBERO-Plus"),
    ("--suite=libero_goal --prompts=published", "Leave it out"),
  ],
)
def test_bad_input_is_named(
  flags, message, root, tmp_path, monkeypatch, capsys
):
  monkeypatch.delenv("LIBERO_PRO_ROOT", raising=False)
  line = ["eval", f"--libero_plus_root={root}", f"--output_dir={tmp_path}"]
  assert cli.main([*line, *flags.split()]) == 2
  assert message in capsys.readouterr().err
