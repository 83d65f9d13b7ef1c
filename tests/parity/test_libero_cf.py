"""LIBERO-CF's task files, from `libero_cf/` in the reference folder."""

import contextlib

import numpy as np
import pytest

from tests import libero_files
from tests import scripted
from tests import toy
from tests.parity import reference
from vlatrace_jax import env
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import sweep
from vlatrace_jax.probes import counterfactuals

pytestmark = libero_files.needed


@pytest.mark.slow
@pytest.mark.parametrize("folder", reference.cases("libero_cf/bddl_files/*"))
def test_every_task_file_runs_or_names_the_asset_that_it_lacks(folder):
  root = folder.parents[1]
  suite = envs.load(folder.name, libero_cf_root=root)
  tasks = env.choose_tasks(suite, None)
  assert len(tasks) == len(list(folder.glob("*.bddl")))
  if folder.name == "libero_cf_ood" and not (root / "assets").exists():
    for task in tasks:
      asset = suite.tasks[task].instruction.split()[3]
      with pytest.raises(errors.UserError, match=f"asset {asset} is missing"):
        suite.check_ready([task], ())
    return
  suite.check_ready(tasks, ())
  for group in suite.group_by_scene(tasks):
    world = suite.open(group, physics="mujoco", slots=len(group))
    with contextlib.closing(world):
      for slot, task in enumerate(group):
        assert env.targets(suite, task)
        world.reset(slot, task, 0)
      before, idle = world.qpos.copy(), [0.0] * 6 + [-1]
      progress = world.step(
        np.tile(idle, (len(group), 5, 1)), np.full(len(group), 5)
      )
      assert (progress.steps == 5).all() and not progress.diverged.any()
      assert np.abs(world.qpos - before)[:, 9:].max() < 0.02


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.parametrize(
  "file", reference.cases("libero_cf/bddl_files/libero_cf_object/08-*")
)
@pytest.mark.parametrize(
  ("thing", "expected"),
  [("orange_juice_1", [1, 0, 1, 0]), ("milk_1", [0, 1, 0, 1])],
)
def test_obeying_is_faithful_and_repeating_is_biased(
  file, thing, expected, checkpoint, tmp_path, monkeypatch
):
  scripted.in_libero(monkeypatch, thing, "basket_1")
  results = sweep.run(
    toy.load_policy(checkpoint, replan_steps=1),
    envs.load("libero_cf_object", libero_cf_root=file.parents[2]),
    conditions=["baseline"],
    tasks=[7],
    trials=2,
    output_dir=tmp_path,
  )
  pooled = results.tables["counterfactual"].iloc[-1]
  assert pooled[list(counterfactuals.MEASURES)].tolist() == expected
  assert "drawn from the task file's regions" in str(results.notes)
  assert not results.summary["comparable"].any()
  setup = dict(zip(*results.shown["published_setup"].rows, strict=True))
  assert (setup["starts"], setup["checkpoint"]) == ("different", "unknown")
