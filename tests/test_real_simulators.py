"""The server, vla-eval and our client classes, on the real simulators.

Each simulator has an interpreter of its own, as docs/serving.md describes.
"""

import collections
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial import transform

from tests import harness
from tests import own
from tests import scripted_networks
from vlatrace_jax import sweep
from vlatrace_jax.runtime import acting
from vlatrace_jax.serving import adapters
from vlatrace_jax.serving import server

pytestmark = [pytest.mark.slow, pytest.mark.lengthy]

Rotation = transform.Rotation

SIMPLER = os.environ.get("VLATRACE_SIMPLER_PYTHON")
CALVIN = os.environ.get("VLATRACE_CALVIN_PYTHON")
CALVIN_DATA = os.environ.get("VLATRACE_CALVIN_DATA")
ROBOTWIN = os.environ.get("VLATRACE_ROBOTWIN_PYTHON")
needs_robotwin = pytest.mark.skipif(
  not (ROBOTWIN and os.environ.get("VLATRACE_ROBOTWIN_ROOT")),
  reason="VLATRACE_ROBOTWIN_PYTHON and VLATRACE_ROBOTWIN_ROOT are not set",
)
needs_simpler = pytest.mark.skipif(
  not SIMPLER, reason="VLATRACE_SIMPLER_PYTHON is not set"
)
needs_calvin = pytest.mark.skipif(
  not (CALVIN and CALVIN_DATA),
  reason="VLATRACE_CALVIN_PYTHON and VLATRACE_CALVIN_DATA are not set",
)

BRIDGE_TASKS = {
  0: "widowx_carrot_on_plate",
  2: "widowx_spoon_on_towel",
  3: "widowx_stack_cube",
}
BOTH_WAYS = ["baseline", scripted_networks.FLIPPED]
ONE_AT_A_TIME = {"port": 0, "policy_batch_size": 1}


def solve(python, script, folder, *arguments):
  file = folder / "solution.json"
  arguments = [harness.SIMULATORS / script, file, *arguments]
  assert harness.start(python, arguments, []).wait() == 0
  return json.loads(file.read_text())


@pytest.fixture(scope="module")
def bridge_solutions(tmp_path_factory):
  folder, names = tmp_path_factory.mktemp("bridge"), BRIDGE_TASKS.values()
  solutions = solve(SIMPLER, "solve_simpler.py", folder, *names)
  return dict(zip(BRIDGE_TASKS, solutions, strict=True))


@pytest.fixture(scope="module")
def calvin_solution(tmp_path_factory):
  folder = tmp_path_factory.mktemp("calvin")
  return solve(CALVIN, "solve_calvin.py", folder, CALVIN_DATA)


@pytest.fixture(scope="module")
def robotwin_solution(tmp_path_factory):
  return solve(ROBOTWIN, "solve_robotwin.py", tmp_path_factory.mktemp("twin"))


def run_robotwin(config):
  def change(settings):
    for entry in settings["benchmarks"]:
      entry["benchmark"] = "real_robotwin:RoboTwin"

  return harness.run(ROBOTWIN, config, [], change=change)


def run_simpler(config):
  return harness.run(
    SIMPLER, config, [], change=lambda settings: settings.update(render="cpu")
  )


def run_calvin(config, benchmark=None):
  def change(settings):
    settings["render"] = "cpu"
    for entry in settings["benchmarks"]:
      entry["benchmark"] = benchmark or entry["benchmark"]
      entry["params"] |= {"dataset_path": CALVIN_DATA, "num_sequences": 2}

  return harness.run(CALVIN, config, [], change=change)


def watch_states(monkeypatch, adapter):
  """Returns a list that gets the state of every observation."""
  states, hand = [], type(adapter).hand

  def watch(self, seen):
    states.append(seen.vector("states"))
    return hand(self, seen)

  monkeypatch.setattr(type(adapter), "hand", watch)
  return states


def watch_first_images(monkeypatch):
  """Returns what the policy is first shown, by condition."""
  images, act = {}, acting.Actor.act

  def watch(actor, queries):
    for query in queries:
      if query.frame.step == 0 and query.scene.masks is not None:
        images.setdefault(query.condition.label, query.shown.images["main"])
    return act(actor, queries)

  monkeypatch.setattr(acting.Actor, "act", watch)
  return images


def assert_follows(places, turns, steps, *, metres, radians):
  """Checks the hand's path against that of the script in the bare simulator."""
  steps = steps[: len(places)]
  places, turns = places[: len(steps)], turns[: len(steps)]
  away = np.linalg.norm(places - [step["hand"] for step in steps], axis=1)
  scripted = Rotation.from_rotvec([step["hand_turn"] for step in steps])
  turned = (turns * scripted.inv()).magnitude()
  print(f"{len(steps)} steps: {away.max():.5f} m, {turned.max():.4f} rad off.")
  assert away.max() < metres and turned.max() < radians


def assert_counts_equal(results, theirs, config):
  entries = json.loads(config.read_text())["benchmarks"]
  counts = collections.Counter(
    (entry["subname"], status)
    for entry in entries
    for eval_id, status, *_ in theirs
    if f"{entry['name']}_" in eval_id
  )
  ours = collections.Counter()
  for row in results.episodes.itertuples():
    ours[row.condition, row.outcome.replace("failure", "fail")] += 1
  assert counts == ours and ours.total() == len(theirs)
  for row in results.summary.itertuples():
    assert row.successes == counts[row.condition, "success"]
  assert sorted(results.episodes["steps"]) == sorted(row[2] for row in theirs)


@needs_simpler
@pytest.mark.parametrize("family", ["openvla", "xvla"])
def test_a_scripted_network_solves_simplerenv_unless_its_gripper_is_flipped(
  family, bridge_solutions, tmp_path, monkeypatch
):
  suite = "simpler_bridge"
  policy = scripted_networks.load(family, suite, tmp_path / "model")
  scripted_networks.stand_in_for_the_network(
    monkeypatch, family, suite, bridge_solutions
  )
  # OpenVLA keeps the benchmark's limit. X-VLA's would be 1,200 steps.
  max_steps = 45 if family == "xvla" else None
  adapter = adapters.adapt(policy, suite, max_steps=max_steps)
  states = watch_states(monkeypatch, adapter)
  with server.vla_eval(
    adapter,
    server.Options(**ONE_AT_A_TIME),
    conditions=BOTH_WAYS,
    tasks=list(BRIDGE_TASKS),
    trials=1,
    output_dir=tmp_path / "run",
    report=False,
  ) as served:
    theirs = run_simpler(served.client_config)
  episodes = served.results.episodes
  assert episodes["outcome"].tolist() == ["success"] * 3 + ["failure"] * 3
  assert_counts_equal(served.results, theirs, served.client_config)
  if family == "openvla":
    assert set(episodes["steps"]) == {60}
    assert not any("comparable" in note for note in served.results.notes)
  each = np.split(np.array(states), episodes["steps"].cumsum())
  for seen, steps in zip(each, bridge_solutions.values(), strict=False):
    turns = Rotation.from_quat(seen[:, 3:7], scalar_first=True)
    assert_follows(seen[:, :3], turns, steps, metres=0.002, radians=0.04)


@needs_simpler
@pytest.mark.parametrize("family", ["openvla", "xvla"])
def test_simplerenvs_masks_cover_what_they_name(family, tmp_path, monkeypatch):
  policy = scripted_networks.load(family, "simpler_bridge", tmp_path / "model")
  regions = ["target", "gripper", "arm", "robot", "background"]
  labels = ["baseline", "gen_no_image", *(f"{one}_black" for one in regions)]
  images = watch_first_images(monkeypatch)
  with server.vla_eval(
    adapters.adapt(policy, "simpler_bridge", max_steps=2),
    server.Options(**ONE_AT_A_TIME, attention=sweep.Attention()),
    conditions=labels,
    tasks=[0],
    trials=1,
    output_dir=tmp_path / "run",
  ) as served:
    theirs = run_simpler(served.client_config)
  assert_counts_equal(served.results, theirs, served.client_config)
  plain = images["baseline"]
  np.testing.assert_array_equal(images["gen_no_image"], plain)  # Paired starts.
  hidden = {one: (images[f"{one}_black"] != plain).any(-1) for one in regions}
  parts = sum(hidden[one] for one in ("target", "robot", "background"))
  np.testing.assert_array_equal(parts, plain.any(axis=-1))
  assert (hidden["robot"] == hidden["gripper"] ^ hidden["arm"]).all()
  # The carrot is orange, the plate pale green, and the gripper nearly black.
  red, green, blue = np.moveaxis(plain.astype(int), -1, 0)
  coloured = ((red > 200) & (blue < 50)) | ((green > 230) & (blue < 200))
  assert coloured.sum() > 5000 and hidden["target"][coloured].mean() > 0.99
  assert hidden["gripper"].sum() > 5000 and plain[hidden["gripper"]].mean() < 60
  assert served.results.tables["localization"]["mean"].notna().any()


@needs_simpler
def test_table_11_runs_on_simplerenv(tmp_path):
  scripted_networks.load("xvla", "simpler_bridge", tmp_path / "model")
  folder = tmp_path / "run"
  command = [sys.executable, "-m", "vlatrace_jax.experiments.serve"]
  command += ["--flagfile=table11", f"--checkpoint={tmp_path / 'model'}"]
  command += ["--domain_id=0", "--tasks=0,2,3", "--trials=1", "--max_steps=1"]
  command += ["--port=0", f"--output_dir={folder}"]
  with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serving:
    try:
      assert "Serving at ws://127.0.0.1" in serving.stdout.readline()
      theirs = run_simpler(folder / "client/vla-eval.yaml")
      serving.communicate(timeout=900)
      assert serving.returncode == 0
    finally:
      serving.kill()
  results = sweep.read(folder)
  assert len(theirs) == 13 * 3 and not results.summary["errors"].any()
  assert_counts_equal(results, theirs, folder / "client/vla-eval.yaml")
  page = (folder / "report.html").read_text()
  assert "Success in each task of simpler_bridge." in page


@needs_calvin
@pytest.mark.parametrize(
  "family", ["pi05", "pi0", "openvla", "openvla_oft", "xvla", "smolvla"]
)
def test_a_scripted_network_solves_calvin_unless_its_gripper_is_flipped(
  family, calvin_solution, tmp_path, monkeypatch
):
  steps = calvin_solution["steps"]
  policy = scripted_networks.load(family, "calvin", tmp_path / "model")
  scripted_networks.stand_in_for_the_network(
    monkeypatch, family, "calvin", {0: steps}
  )
  longest = np.diff([0, *calvin_solution["ends"]]).max()
  adapter = adapters.adapt(policy, "calvin", max_steps=int(longest) + 10)
  states = watch_states(monkeypatch, adapter)
  with server.vla_eval(
    adapter,
    server.Options(**ONE_AT_A_TIME),
    conditions=BOTH_WAYS,
    trials=1,
    output_dir=tmp_path / "run",
  ) as served:
    theirs = run_calvin(served.client_config, "chosen_chain:Calvin")
  lengths = [json.loads(row[-1])["completed_subtasks"] for row in theirs]
  assert served.results.tables["chains"]["length"].tolist() == lengths == [5, 0]
  assert_counts_equal(served.results, theirs, served.client_config)
  # Only the first subtask: it may end a step apart, which shifts the others.
  seen = np.array(states[: calvin_solution["ends"][0] - 1])
  turns = Rotation.from_euler("xyz", seen[:, 3:6])
  assert_follows(seen[:, :3], turns, steps, metres=0.002, radians=0.04)


@needs_calvin
def test_calvin_is_driven_with_a_knockout_and_a_mask(policy, tmp_path):
  labels = ["baseline", "gen_no_image", "target_black", "robot_black"]
  with server.vla_eval(
    adapters.adapt(policy, "calvin", max_steps=10),
    server.Options(port=0, attention=sweep.Attention()),
    conditions=labels,
    trials=2,
    output_dir=tmp_path,
  ) as served:
    theirs = run_calvin(served.client_config)
  episodes = served.results.episodes
  assert len(theirs) == len(episodes) == 8 and not episodes["error"].any()
  assert episodes["hand_x"].nunique() == 8  # Every condition has its effect.
  plain, hidden = (
    (harness.first_still(tmp_path, label) < 10).all(axis=-1).sum()
    for label in ("baseline", "robot_black")
  )
  assert hidden > plain + 2000


class _Closing(own.Policy):
  """Closes CALVIN's gripper, and raises it by 2 cm."""

  def __init__(self, family):
    super().__init__(family=family, absolute_actions=family == "xvla")

  def prepare(self, instruction, images, state):
    return super().prepare(instruction, images[:, :4, :4], state)

  def to_env(self, actions, state):
    if self.description.family != "xvla":
      return np.tile([0, 0, 0.1, 0, 0, 0, -1.0], (2, 1))
    up = state + 0.004 * np.eye(20)[2]
    return np.tile([*up[:9], 1, *up[10:]], (2, 1))


@needs_calvin
@pytest.mark.parametrize("family", ["own", "xvla"])
def test_vla_evals_own_class_closes_calvins_fingers(
  family, tmp_path, monkeypatch
):
  adapter = adapters.adapt(_Closing(family), "calvin", max_steps=10)
  states = watch_states(monkeypatch, adapter)

  def stock(settings):
    name = "vla_eval.benchmarks.calvin.benchmark:CALVINBenchmark"
    params = {"dataset_path": CALVIN_DATA, "num_sequences": 2}
    entry = {"benchmark": name, "params": params, "max_tasks": 1}
    settings.update(render="cpu", benchmarks=[entry])

  sweeping = {"conditions": ["baseline"], "trials": 1, "output_dir": tmp_path}
  with server.vla_eval(adapter, server.Options(port=0), **sweeping) as served:
    harness.run(CALVIN, served.client_config, [], change=stock)
  first, *_, last = states
  print(first.round(3), last.round(3))
  assert first[6] > 0.07 and last[6] < 0.01
  np.testing.assert_allclose(last[:3] - first[:3], [0, 0, 0.018], atol=0.006)
  np.testing.assert_allclose(np.sin(last[3:6] - first[3:6]), 0, atol=0.02)
  assert served.results.tables["chains"]["length"].tolist() == [0]


@needs_robotwin
@pytest.mark.parametrize("family", ["openvla_oft", "xvla"])
def test_a_scripted_network_rings_robotwins_bell_unless_its_gripper_is_flipped(
  family, robotwin_solution, tmp_path, monkeypatch
):
  policy = scripted_networks.load(family, "robotwin", tmp_path / "model")
  scripted_networks.stand_in_for_the_network(
    monkeypatch, family, "robotwin", {1: robotwin_solution}
  )
  limit = len(robotwin_solution)
  with server.vla_eval(
    adapters.adapt(policy, "robotwin", max_steps=limit),
    server.Options(**ONE_AT_A_TIME),
    conditions=BOTH_WAYS,
    tasks=[1],
    trials=1,
    output_dir=tmp_path / "run",
    report=False,
  ) as served:
    theirs = run_robotwin(served.client_config)
  episodes = served.results.episodes
  assert episodes["outcome"].tolist() == ["success", "failure"]
  assert episodes["steps"].tolist()[1] == limit
  assert_counts_equal(served.results, theirs, served.client_config)


@needs_robotwin
def test_robotwins_masks_find_each_tasks_object(tmp_path, monkeypatch):
  policy = scripted_networks.load("openvla_oft", "robotwin", tmp_path / "model")
  shown, act = {}, acting.Actor.act

  def watch(actor, queries):
    for query in queries:
      if query.scene.masks is not None:
        shown[query.scene.targets] = query
    return act(actor, queries)

  monkeypatch.setattr(acting.Actor, "act", watch)
  with server.vla_eval(
    adapters.adapt(policy, "robotwin", max_steps=1),
    server.Options(**ONE_AT_A_TIME, attention=sweep.Attention()),
    conditions=["target_black"],
    trials=1,
    output_dir=tmp_path / "run",
  ) as served:
    theirs = run_robotwin(served.client_config)
  assert_counts_equal(served.results, theirs, served.client_config)
  assert len(shown) == 5
  for (target,), query in shown.items():
    masks, value = query.scene.masks, query.scene.instances.index
    assert 100 < (masks[0] == value(target)).sum() < masks[0].size / 3
    assert not query.shown.images["main"][masks[0] == value(target)].any()
    for wrist in masks[1:]:  # Each wrist's camera sees its own fingers.
      assert (wrist == value("gripper")).sum() > 100
