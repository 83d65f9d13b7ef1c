"""LIBERO-Plus and LIBERO-PRO against their own code, from the user's copies.

docs/robustness.md says what these need.
"""

import contextlib
import json
import os

import numpy as np
import pytest

from tests import harness
from vlatrace_jax import envs
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.libero import settling
from vlatrace_jax.envs.libero.original import launcher
from vlatrace_jax.envs.libero.plus import noise

pytestmark = [pytest.mark.slow, pytest.mark.lengthy]

PYTHON = os.environ.get("VLATRACE_FORKS_PYTHON")
ACTIONS = np.tile([0.4, -0.3, -0.3, 0.1, 0.2, -0.2, 1.0], (8, 1))
NOISES = [1, 10, 11, 20, 21, 26, 30, 31, 40, 41, 50]
SEED = 7


def needs(*variables):
  unset = [name for name in variables if not os.environ.get(name)]
  return pytest.mark.skipif(bool(unset), reason=f"Not set: {', '.join(unset)}")


def own_name(suite):
  return suite.name.replace("_plus", "").replace("_pro", "")


def run_original(chosen, folder, noises=()):
  suite = chosen[0][0]
  package = folder / "libero/libero"
  launcher._link_package(package, suite.folder, suite.sources.libero.folder)
  places = {
    "assets": package / "assets",
    "benchmark_root": package,
    "bddl_files": suite.folder / "bddl_files",
    "init_states": suite.folder / "init_files",
    "datasets": folder,
  }
  (folder / "config.yaml").write_text(json.dumps(places, default=str))
  job = {
    "tasks": [(own_name(suite), task) for suite, task in chosen],
    "actions": ACTIONS.tolist(),
    "noises": noises,
    "seed": SEED,
    "output": str(folder),
  }
  (folder / "job.json").write_text(json.dumps(job))
  process = harness.start(
    PYTHON,
    [harness.SIMULATORS / "fork_episodes.py", folder / "job.json"],
    [folder],
    LIBERO_CONFIG_PATH=str(folder),
    MUJOCO_GL="osmesa",
    TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1",
  )
  assert process.wait() == 0


def compare(name, task, folder):
  """Records a task's start as users do, and plays it beside the original."""
  settling.record(
    envs.load(name, SEED),
    tasks=[task],
    trials=1,
    output_dir=folder / "starts",
    original_python=PYTHON,
  )
  suite = envs.load(name, SEED, starts_dir=folder / "starts")
  theirs = np.load(folder / f"{own_name(suite)}-{task}.npz")
  published = envs.load(name, SEED, prompts="published").tasks[task]
  assert (published.name, published.instruction) == (
    theirs["name"],
    theirs["prompt"],
  )
  if suite.category(task) in ("language", "lan", "task"):
    assert suite.tasks[task].instruction == theirs["language"]
  assert not suite.caveats(task)
  with contextlib.closing(suite.open([task], physics="mujoco", slots=1)) as env:
    env.reset(0, task, 0)
    start_gap = np.abs(env.qpos[0] - theirs["qpos"]).max()
    images = env.observe([0], ["main", "wrist"]).images[0]
    env.step(ACTIONS[None], np.array([len(ACTIONS)]))
    arm_gap = np.abs(env.qpos[0] - theirs["later_qpos"])[:7].max()
  levels = np.abs(images[:, ::-1, ::-1].astype(int) - theirs["images"])
  print(
    f"\n{name} {suite.category(task)} {task}: start {start_gap:.1e}, arm "
    f"{arm_gap:.1e}, grey levels {levels.mean(axis=(1, 2, 3)).round(3)}"
  )
  assert start_gap < 1e-9 and arm_gap < 1e-6
  assert levels.mean(axis=(1, 2, 3)).max() < 1
  return suite, theirs


def plus_sample():
  """Returns a variant of each category and suite in which nothing is random."""
  chosen = []
  for name in catalog.PLUS:
    for category in ("camera", "robot", "language", "noise", "layout"):
      suite = envs.load(name, SEED, plus_categories=[category], plus_sample=20)
      steady = [
        task
        for task in suite.present
        if suite.variants[task].noise in (0, *range(11, 31))
      ]
      chosen.append((suite, steady[len(chosen) % len(steady)]))
  return chosen


@needs("VLATRACE_FORKS_PYTHON", "LIBERO_PLUS_ROOT")
def test_libero_plus_agrees_with_its_own_code(tmp_path):
  chosen = plus_sample()
  run_original(chosen, tmp_path, NOISES)
  for suite, task in chosen:
    suite, theirs = compare(suite.name, task, tmp_path)
    ((position, quaternion),) = suite._setup(task).look.camera_poses.values()
    np.testing.assert_allclose(position, theirs["camera_pos"], atol=1e-9)
    cosine = quaternion @ theirs["camera_quat"] / np.linalg.norm(quaternion)
    assert abs(cosine) > 1 - 1e-9
  noisy = np.load(tmp_path / "noises.npz")
  for number in NOISES:
    ours = noise.apply(noisy["plain"], number, np.random.RandomState(number))
    levels = np.abs(ours.astype(int) - noisy[str(number)]).mean()
    print(f"noise {number}: {levels:.3f} grey levels")
    assert levels < 1


@needs("VLATRACE_FORKS_PYTHON", "LIBERO_PRO_ROOT")
def test_libero_pro_agrees_with_its_own_code(tmp_path):
  names = ["spatial_lan", "object_swap", "goal_task", "10_swap", "goal_lan"]
  names += ["goal_object", "object_object", "10_task"]
  chosen = [
    (envs.load(f"libero_pro_{name}", SEED), task)
    for task, name in enumerate(names)
  ]
  run_original(chosen, tmp_path)
  for suite, task in chosen:
    compare(suite.name, task, tmp_path)


@needs("LIBERO_PRO_ROOT")
@pytest.mark.parametrize("name", catalog.PRO)
def test_every_task_of_libero_pro_that_has_its_files_steps(name):
  suite = envs.load(name)
  print(f"\n{name} lacks {suite.missing_tasks()}")
  suite.check_ready(suite.present, cameras=())
  for tasks in suite.group_by_scene(suite.present):
    opened = suite.open(tasks, physics="mujoco", slots=len(tasks))
    with contextlib.closing(opened) as env:
      for slot, task in enumerate(tasks):
        env.reset(slot, task, 0)
      counts = np.full(len(tasks), 2)
      progress = env.step(np.tile(ACTIONS[:2], (len(tasks), 1, 1)), counts)
    assert not progress.diverged.any() and not progress.success.any()
