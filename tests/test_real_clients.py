"""The server against openpi-client and vla-eval themselves.

They are installed from the package index, apart from our environment, since
openpi-client would take NumPy and JAX back.
"""

import collections
import json
import os
import subprocess
import sys

import numpy as np
from PIL import Image
import pytest

from tests import clients
from tests import families
from tests import harness
from tests import installing
from tests import libero_files
from tests import toy
from vlatrace_jax import envs
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.libero import init_states
from vlatrace_jax.envs.libero.original import launcher
from vlatrace_jax.runtime import acting
from vlatrace_jax.serving import adapters
from vlatrace_jax.serving import server

pytestmark = [pytest.mark.slow, pytest.mark.lengthy]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
  if given := os.environ.get("VLATRACE_CLIENTS"):
    return given
  folder = tmp_path_factory.mktemp("clients")
  wanted = ["vla-eval==0.8.0", "openpi-client==0.1.2"]
  installing.pip_install(sys.executable, "--target", folder, *wanted)
  return folder


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
  return installing.new_python(tmp_path_factory.mktemp("bare"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
  """The original LIBERO's interpreter, suite, folder and variables."""
  suite, home = envs.load("libero_spatial"), tmp_path_factory.mktemp("libero")
  folder = suite.sources.libero.path("envs/env_wrapper.py").parents[1]
  (home / "libero").mkdir()
  (home / "libero/libero").symlink_to(folder)
  places = {it: str(folder / it) for it in ("assets", "bddl_files")}
  (home / "config.yaml").write_text(json.dumps(places))
  np.save(home / "init.npy", init_states.read(suite.init_file(0))[:2])
  variables = {"LIBERO_CONFIG_PATH": str(home), "MUJOCO_GL": "osmesa"}
  variables["PYOPENGL_PLATFORM"] = "osmesa"
  python = launcher.find_python(os.environ.get("VLATRACE_ORIGINAL_PYTHON"))
  return python, suite, home, variables


def test_a_sweep_by_several_workers_matches_vla_evals_counts(
  checkpoint, packages, bare_python, tmp_path, monkeypatch
):
  instructions = [it.instruction for it in catalog.tasks("libero_spatial")]
  monkeypatch.setenv("INSTRUCTIONS", json.dumps(instructions))
  monkeypatch.setenv("VLATRACE_API_KEY", "secret")
  labels, folder = (
    ["baseline", "gen_no_image", "gen_no_text@1w1"],
    tmp_path / "a",
  )
  command = [sys.executable, "-m", "vlatrace_jax.experiments.serve"]
  command += [f"--checkpoint={checkpoint}", "--openpi_config=pi05_libero"]
  command += ["--protocol=vla-eval", "--port=0", "--suite=libero_spatial"]
  command += [f"--conditions={','.join(labels)}", f"--output_dir={folder}"]
  command += ["--tasks=0-2", "--trials=8", "--max_steps=12"]
  with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serving:
    try:
      assert "Serving at ws://127.0.0.1" in serving.stdout.readline()
      config = folder / "client/vla-eval.yaml"
      theirs = harness.run(
        bare_python, config, [packages], 3, harness.stand_in("Listed")
      )
      assert serving.wait(300) == 0
    finally:
      serving.kill()
  ours = sweep.read(folder)
  print(ours.summary)
  assert len({shard for *_, shard, _ in theirs}) > 1
  for number, row in enumerate(ours.summary.itertuples()):
    its = [it for it in theirs if f"run0_{number}_" in it[0]]
    counts = collections.Counter(status for _, status, *_ in its)
    assert counts == {"success": row.successes, "fail": 24 - row.successes}
    steps = ours.episodes.query("condition == @row.condition")["steps"]
    assert sorted(steps) == sorted(it[2] for it in its)
  assert len(theirs) == 72 and not ours.summary["errors"].any()
  assert "secret" not in (folder / "manifest.json").read_text()

  # vla-eval's own way of listing episodes, once for each condition.
  def unlisted(settings):
    entry = {"benchmark": "stand_ins:Drifting", "episodes_per_task": 8}
    settings["benchmarks"] = [
      entry | {"name": it, "max_tasks": 3} for it in "abc"
    ]

  policy = toy.load_policy(checkpoint)
  with server.vla_eval(
    adapters.adapt(policy, "libero_spatial", max_steps=12),
    server.Options(port=0),
    **{"conditions": labels, "tasks": range(3), "trials": 8, "report": False},
    output_dir=tmp_path / "b",
  ) as served:
    harness.run(bare_python, served.client_config, [packages], 2, unlisted)
  same = ["condition", "task", "trial", "outcome", "steps", "hand_x"]
  assert served.results.episodes[same].equals(ours.episodes[same])


def test_a_worker_that_dies_in_an_episode_leaves_an_error(
  policy, packages, bare_python, tmp_path, monkeypatch
):
  monkeypatch.setenv(
    "INSTRUCTIONS", json.dumps([clients.libero_task()["name"]])
  )
  adapter = adapters.adapt(policy, "libero_spatial", max_steps=4)
  sweeping = {"conditions": ["baseline"], "tasks": [0], "trials": 2}
  sweeping |= {"output_dir": tmp_path, "report": False}
  with server.vla_eval(adapter, server.Options(port=0), **sweeping) as served:
    harness.run(
      bare_python,
      served.client_config,
      [packages],
      1,
      harness.stand_in("Dying"),
    )
    served.wait(linger=0)
  rows = served.results.episodes[["outcome", "steps", "error"]].values.tolist()
  assert rows == [["failure", 4, ""], ["error", 3, "client disconnected"]]


@libero_files.needed
def test_openpis_client_plays_the_original_libero(
  policy, packages, original, tmp_path
):
  python, suite, home, variables = original
  text, label = suite.tasks[0].instruction, "gen_no_text@1w1"
  options = server.Options(port=0, api_key="secret")
  with server.openpi(adapters.adapt(policy), label, options) as served:
    arguments = [harness.SIMULATORS / "openpi_libero.py", served.port, "secret"]
    arguments += [suite.task_file(0), text, home / "init.npy", suite.max_steps]
    arguments.append(tmp_path / "asked.npz")
    assert (
      harness.start(python, arguments, [home, packages], **variables).wait()
      == 0
    )
  asked, actor = dict(np.load(tmp_path / "asked.npz")), acting.Actor(policy)

  def act(images, state, replan):
    # The client has resized them to the released model's size already.
    side = (224, 224), Image.Resampling.BILINEAR
    images = np.stack([Image.fromarray(it).resize(*side) for it in images])
    seed = (0, "libero", 0, 0, replan)
    return actor.act(
      [families.query_of(policy, label, text, images, state, seed)]
    )[0]

  assert len(asked["chunk"]) == 2 * 44
  for replan, (raw, state, chunk) in enumerate(
    zip(*asked.values(), strict=True)
  ):
    np.testing.assert_array_equal(chunk, act(raw[:, ::-1, ::-1], state, replan))
  world = suite.open([0], physics="mujoco", slots=1)
  world.reset(0, 0, 0)
  seen = world.observe([0], ("main", "wrist"))
  world.close()
  ours, twice = (
    abs(asked["chunk"][0] - act(it, seen.state[0], 0)).max()
    for it in (seen.images[0], seen.images[0, :, ::-1, ::-1])
  )
  print(f"Against our own world: {ours:.2g}; turned again: {twice:.2g}.")
  assert 10 * ours < twice


@libero_files.needed
def test_the_original_liberos_masks_are_those_of_our_world(
  policy, packages, original, tmp_path, monkeypatch
):
  python, suite, home, variables = original
  task = {"language": suite.tasks[0].instruction, "problem_folder": suite.name}
  task |= {"bddl_file": suite.task_file(0).name}
  task |= {"init_states": str(home / "init.npy")}
  monkeypatch.setenv("LIBERO_TASK", json.dumps(task))
  sweeping = {"conditions": ["target_black"], "tasks": [0], "trials": 1}
  sweeping |= {"report": False}
  with server.vla_eval(
    adapters.adapt(policy, suite.name, max_steps=6),
    server.Options(port=0, attention=sweep.Attention()),
    **sweeping,
    output_dir=tmp_path / "served",
  ) as served:
    path, change = [home, packages], harness.stand_in("Libero")
    harness.run(python, served.client_config, path, 1, change, **variables)
  sweeping |= {"max_steps": 6, "attention": sweep.Attention()}
  sweep.run(policy, suite, output_dir=tmp_path / "ours", **sweeping)
  theirs, ours = (
    dict(np.load(next(tmp_path.glob(f"{it}/attention/*/*.view.npz"))))
    for it in ("served", "ours")
  )
  hidden = [~it["images"][0].any(axis=-1) for it in (theirs, ours)]
  overlap = (hidden[0] & hidden[1]).sum() / (hidden[0] | hidden[1]).sum()
  print(f"The hidden pixels overlap by {overlap:.4f}.")
  assert overlap > 0.98 and hidden[0].sum() > 1000
  np.testing.assert_array_equal(theirs["regions"][0], ours["regions"][0])


def test_our_simplerenv_class_on_a_stand_in(packages, bare_python, tmp_path):
  (tmp_path / "model").mkdir()
  policy = models.load(
    families.write_openvla(tmp_path / "model", "bridge_orig")
  )
  labels = ["target_black", "gripper_black", "background_black"]
  sweeping = {"conditions": labels, "tasks": [1], "trials": 2, "report": False}
  adapter = adapters.adapt(policy, "simpler_bridge", max_steps=2)
  folder = tmp_path / "run"
  with server.vla_eval(
    adapter, clients.LOCAL, output_dir=folder, **sweeping
  ) as it:
    harness.run(
      bare_python, it.client_config, [packages], 1, harness.stand_in("Simpler")
    )
  assert it.results.episodes["outcome"].tolist() == ["failure", "success"] * 3
  for label, band in zip(labels, [1, 3, 0], strict=True):
    dark = harness.first_still(folder, label)[7:28:6, 16, 0] < 50
    assert np.flatnonzero(dark).tolist() == [band]


def test_our_robotwin_class_on_a_stand_in(packages, bare_python, tmp_path):
  (tmp_path / "model").mkdir()
  policy = models.load(families.write_xvla(tmp_path / "model"))
  labels = ["target_black", "arm_black"]
  sweeping = {"conditions": labels, "tasks": [3], "trials": 2, "report": False}
  adapter, folder = adapters.adapt(policy, "robotwin"), tmp_path / "run"
  options = server.Options(port=0)
  with server.vla_eval(adapter, options, output_dir=folder, **sweeping) as it:
    harness.run(
      bare_python, it.client_config, [packages], 1, harness.stand_in("RoboTwin")
    )
  assert it.results.summary["successes"].tolist() == [2, 2]
  assert set(it.results.episodes["start"]) == {"seed 100000", "seed 100001"}
  for label, band in zip(labels, [1, 2], strict=True):
    dark = harness.first_still(folder, label)[7:28:6, 16, 0] < 50
    assert np.flatnonzero(dark).tolist() == [band]
