"""Each family on each remote benchmark, and the reports of their sweeps.

The conventions that are expected here are those of vla-eval 0.8's classes, and
of the simulators behind them.
"""

import dataclasses
import json

import numpy as np
import pandas
from PIL import Image
import pytest
from scipy.spatial import transform

from tests import clients
from tests import families
from tests import own
from tests import toy
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.experiments import flagfile
from vlatrace_jax.models.openvla import images as openvla_images
from vlatrace_jax.report import page
from vlatrace_jax.runtime import acting
from vlatrace_jax.serving import adapters
from vlatrace_jax.serving import server
from vlatrace_jax.serving import wire
from vlatrace_jax.tokens import Role

Rotation = transform.Rotation

CHAIN = ["open_drawer", "turn_on_led", "stack_block", "close_drawer", "a"]
TASKS = {
  "libero_spatial": clients.libero_task(),
  "calvin": {"seq_idx": 0, "eval_sequence": CHAIN},
  "simpler_bridge": {"task_name": "widowx_carrot_on_plate", "episode_idx": 0},
  "robotwin": {"name": "click_alarmclock", "seed": 100_000},
}
PAIRS = [
  *((it, "libero_spatial") for it in ("pi05", "openvla", "oft", "xvla")),
  *((it, "calvin") for it in ("pi05", "openvla", "oft", "xvla")),
  *((it, "simpler_bridge") for it in ("openvla", "xvla")),
  *((it, "robotwin") for it in ("two_arms", "xvla")),
]
POSES = np.array([0.1, 0.2, 0.3, 0.5, 0.5, -0.5, 0.5, 1.0] * 2)


def _write_two_arms(folder):
  families.write_oft(folder, "aloha", step=1, sizes=(25, 14, 14))
  ends = {"min": 0.0, "q01": 0.25, "q99": 0.5, "max": 1.0}
  bounds = {name: [value] * 14 for name, value in ends.items()}
  statistics = {"aloha": {"action": bounds, "proprio": bounds}}
  (folder / "dataset_statistics.json").write_text(json.dumps(statistics))
  return folder


@pytest.fixture(scope="module")
def policies(tmp_path_factory, policy):
  new = tmp_path_factory.mktemp
  return {
    "pi05": policy,
    "openvla": models.load(families.write_openvla(new("a"), "own")),
    "oft": models.load(families.write_oft(new("b"), "own")),
    "two_arms": models.load(_write_two_arms(new("c"))),
    "xvla": models.load(families.write_xvla(new("d"))),
  }


def fields(**values):
  return wire.unpack(wire.pack(values))


def six(rotation):
  matrix = rotation.as_matrix()
  return [matrix[row, column] for row in range(3) for column in range(2)]


@pytest.mark.parametrize(("family", "suite"), PAIRS)
@pytest.mark.parametrize("close", [True, False])
def test_a_close_command_narrows_the_fingers(policies, family, suite, close):
  adapter = adapters.adapt(policies[family], suite)
  # What each model is trained to put out, before it is unnormalized.
  if family == "xvla":
    turn = [1, 0, 0, 0, 1, 0] if "libero" in suite else [1, 0, 0, 1, 0, 0]
    chunk = np.array([[0, 0, 0, *turn, close] * 2], float)
  elif family == "two_arms":
    chunk = np.full((1, 14), -1.0 if close else 1.0)
  elif family == "pi05":  # The simulator's own sign.
    chunk = np.full((1, 7), 1.0 if close == ("libero" in suite) else -1.0)
  else:
    chunk = np.full((1, 7), 0.0 if close else 1.0)
  sent = adapter.command(adapter.policy.to_env(chunk, np.zeros(8))[0], 0)
  if suite == "robotwin":
    narrows = set(sent.reshape(2, -1)[:, -1].clip(0, 1) < 0.5)
  elif suite == "simpler_bridge":
    narrows = {not sent[6] > 0.5}
  elif suite == "calvin":
    absolute = adapter.client_parameters()["absolute_action"]
    narrows = {sent[6] > 0 if absolute else not sent[6] > 0}
  else:
    narrows = {not sent[6] < 0}
  assert narrows == {close}


def test_calvins_moves_are_sent_in_metres_and_radians(policies):
  sent = adapters.adapt(policies["oft"], "calvin").command(np.ones(7), 0)
  np.testing.assert_allclose(sent, [0.02] * 3 + [0.05] * 3 + [1])


def test_xvla_holding_still_asks_for_the_pose_that_it_has(policies):
  turn = Rotation.from_euler("xyz", angles := [3.0, -0.2, 1.5])
  adapter = adapters.adapt(policies["xvla"], "calvin")
  seen = fields(states=[0.1, 0.2, 0.3, *angles, 0.08, 1.0])
  state = adapter.state(seen, None)
  np.testing.assert_allclose(state, [0.1, 0.2, 0.3, *six(turn), 1] + [0] * 10)
  sent = adapter.command(state, 0)
  np.testing.assert_allclose(sent[:6], [0.1, 0.2, 0.3, *turn.as_rotvec()])
  last = np.arange(20.0)
  assert adapter.state(seen, last).tolist() == [*range(10)] + [0] * 10

  adapter = adapters.adapt(policies["xvla"], "robotwin")
  state = adapter.state(fields(poses=POSES), None)
  assert state[[9, 19]].tolist() == [-1, -1]
  np.testing.assert_allclose(adapter.command(state, 0), POSES)
  fed = adapter.state(fields(poses=POSES * 0 + 0.25), state)
  np.testing.assert_allclose(fed[:10], [*state[:9], 0.5], atol=1e-12)
  with pytest.raises(errors.UserError, match="takes joints only"):
    adapter.state(fields(joint_state=np.zeros(14)), None)

  adapter = adapters.adapt(policies["xvla"], "simpler_bridge")
  state = adapter.state(fields(states=POSES[:8]), None)
  np.testing.assert_allclose(
    adapter.command(state, 0), [0.1, 0.2, 0.3, 0, np.pi / 2, 0, 1]
  )
  state[9] = 0.85
  assert [adapter.command(state, it)[6] for it in range(4)] == [1, -1, -1, 1]
  with pytest.raises(FloatingPointError):
    adapter.command(np.zeros(20), 0)


def test_openvla_follows_simplerenvs_wrapper(policies):
  policy = adapters.adapt(policies["openvla"], "simpler_bridge").policy
  assert not policy.description.settings["center_crop"]
  assert policy.description.patches.crop == 1
  assert policies["openvla"].for_suite("calvin").description.patches.crop < 1
  (image,) = clients.pictures(0, 1, (24, 32))
  means = image.reshape(8, 3, 8, 4, 3).mean(axis=(1, 3))
  shown = policy.prepare("a", image[None], np.zeros(8)).images[0]
  assert abs(shown - means).max() <= 0.5
  ramp = (
    np.array([0, 30, 60], np.uint8)[None, :, None].repeat(3, 0).repeat(3, 2)
  )
  assert openvla_images.resize_by_area(ramp, 2)[0, :, 0].tolist() == [10, 50]
  chunk = np.array([[0, 0, 0, 0.9, -0.8, 0.7, 1]])
  roll, pitch, yaw = policy.unnormalize(chunk)[0, 3:6]
  x, y, z = map(Rotation.from_rotvec, np.diag([roll, pitch, yaw]))
  np.testing.assert_allclose(
    policy.to_env(chunk, None)[0, 3:6], (z * y * x).as_rotvec()
  )


def test_oft_takes_its_two_armed_constants(policies):
  policy = adapters.adapt(policies["two_arms"], "robotwin").policy
  assert len(policy.description.cameras) == 3
  assert policy.description.replan_steps == 25
  chunk = np.array([[-1.0] * 7 + [1.0] * 7])
  assert policy.to_env(chunk, None).tolist() == [[0] * 7 + [1] * 7]


@pytest.mark.parametrize(
  ("suite", "wrists"), [("simpler_bridge", 0), ("calvin", 1), ("robotwin", 2)]
)
def test_xvlas_views_are_named_as_what_they_are(policies, suite, wrists):
  policy = adapters.adapt(policies["xvla"], suite).policy
  images = clients.pictures(0, 1 + wrists, (24, 32))
  inputs = policy.prepare("a", images, np.zeros(20))
  roles = policy.roles(inputs).tolist()
  each = roles.count(Role.MAIN_IMAGE)
  assert roles.count(Role.WRIST_IMAGE) == (each if wrists >= 1 else 0)
  assert roles.count(Role.CAMERA_3) == (each if wrists == 2 else 0)
  assert roles.count(Role.EMPTY_IMAGE) == (2 - wrists) * each
  images[:] = 0
  images[:, :6, -8:] = 255  # No camera is turned, and none is padded.
  bright = policy.prepare("a", images, np.zeros(20)).images[..., 0] > 0
  assert bright[:, :12, -12:].all() and bright.mean() < 0.1


def test_xvla_is_not_shown_its_grippers(policies):
  policy = policies["xvla"].for_suite("calvin")
  state = policy.prepare("a", clients.pictures(), np.ones(20)).state
  assert np.flatnonzero(state == 0).tolist() == [9, 19]


def test_xvla_opens_as_its_authors_publish_it(tmp_path):
  ours = models.load(families.write_xvla(tmp_path, 224), domain_id=2)
  settings = json.loads((tmp_path / "config.json").read_text())
  kept = "florence_config depth num_heads num_domains len_soft_prompts dim_time"
  theirs = {name: settings[name] for name in (*kept.split(), "use_proprio")}
  theirs |= {"model_type": "xvla", "num_actions": 4, "action_mode": "ee6d"}
  (tmp_path / "config.json").write_text(json.dumps(theirs))
  (tmp_path / "policy_preprocessor.json").unlink()
  with pytest.raises(errors.UserError, match="2 for CALVIN"):
    models.load(tmp_path)
  opened = models.load(tmp_path, domain_id=2, proprio="measured")
  assert opened.description.settings == ours.description.settings
  assert opened.description.denoising_steps == 10
  images = clients.pictures()
  shown, padded = (
    it.prepare("a", images, np.zeros(8)).images for it in (opened, ours)
  )
  bicubic = Image.fromarray(images[0]).resize((224, 224), Image.BICUBIC)
  red = (np.asarray(bicubic)[..., 0] / 255 - 0.485) / 0.229
  np.testing.assert_allclose(shown[0, ..., 0], red, atol=1e-5)
  assert abs(shown - padded).max() > 0.1


def test_rlinfs_calvin_recipe_reads_a_state_of_seven(checkpoint, tmp_path):
  bounds = {"q01": [-1.0] * 7, "q99": [1.0] * 7}
  file = tmp_path / "norm_stats.json"
  file.write_text(
    json.dumps({"norm_stats": {"state": bounds, "actions": bounds}})
  )
  policy = toy.load_policy(
    checkpoint, openpi_config="rlinf_pi05_calvin", norm_stats=file
  )
  assert policy.description.noise_shape[0] == 5
  assert policy.description.suites == ("calvin",)
  assert policy.prepare("a", clients.pictures(), np.zeros(8)).images.ndim == 4


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.parametrize(("family", "suite"), PAIRS[1:])
def test_every_pair_is_served_as_in_process(policies, family, suite, tmp_path):
  adapter = adapters.adapt(policies[family], suite)
  keys = [adapter.cameras[it] for it in adapter.policy.description.cameras]
  seen = clients.observation(keys, 0, (24, 32), masks=True, poses=POSES)
  seen["joint_state"] = np.linspace(0, 1, 14)
  options = server.Options(port=0, attention=sweep.Attention())
  sweeping = {"conditions": ["gen_no_text"], "tasks": [0], "trials": 1}
  with server.vla_eval(adapter, options, output_dir=tmp_path, **sweeping) as it:
    client = clients.VlaEval(it)
    (reply,) = client.play(TASKS[suite], seen, 1, completed_subtasks=0)
  start = adapter.identify(fields(**TASKS[suite]))
  query = families.query_of(
    adapter.policy,
    "gen_no_text",
    text=start.instruction or "open the drawer",
    images=np.stack([*seen["images"].values()]),
    state=adapter.state(fields(**seen), None),
    seed=(0, suite, 0, start.draw, 0),
  )
  (chunk,) = acting.Actor(adapter.policy).act([query])
  expected = adapter.command(chunk[0], 0)
  np.testing.assert_allclose(reply["actions"], expected, atol=1e-5)
  assert set(it.results.tables["localization"]["camera"]) == {
    *adapter.policy.description.cameras
  }


class _Wide(own.Policy):
  """A user's cheap policy, for any pictures and any width of action."""

  def __init__(self, width):
    super().__init__()
    self.width = width

  def prepare(self, instruction, images, state):
    return super().prepare(instruction, images[:, :4, :4], state)

  def to_env(self, actions, state):
    return np.resize(actions, (2, self.width))


@pytest.fixture
def drawn(monkeypatch):
  """The report's figures by name, which are not saved."""
  figures = {}

  def keep(*given):
    (block,) = [it for it in given if isinstance(it, page.Figure)]
    figures[block.name] = block.draw
    return []

  monkeypatch.setattr(page, "_save_figure", keep)
  return figures


def serve(suite, folder, max_steps, **sweeping):
  policy = _Wide(14 if suite == "robotwin" else 7)
  adapter = adapters.adapt(policy, suite, max_steps=max_steps)
  return server.vla_eval(adapter, clients.LOCAL, output_dir=folder, **sweeping)


def flagged(name, flag):
  given = [it for it in flagfile.expand([f"--flagfile={name}"]) if flag in it]
  return given[-1].partition("=")[2].split(",")


def test_calvin_reports_its_chain_lengths(tmp_path, drawn):
  seen = clients.observation(["rgb_static"], masks=True)
  lengths = {"baseline": [5, 2, 1, 0], "arm_black": [1, 2, 0, 0]}
  with serve("calvin", tmp_path, 1, conditions=[*lengths], trials=4) as served:
    client = clients.VlaEval(served)
    for done in lengths.values():
      for trial, length in enumerate(done):
        client.start({"seq_idx": trial, "eval_sequence": CHAIN})
        replies = [
          client.act(seen | {"episode_restart": subtask > 0})
          for subtask in range(min(length + 1, 5))
        ]
        # Each subtask drops the queue of the last.
        assert {it["queued"] for it in replies} == {1}
        client.end(length == 5, completed_subtasks=length)
  chains = pandas.read_csv(tmp_path / "chains.csv").set_index("condition")
  assert chains["length"].tolist() == [2, 0.75]
  assert chains["drop"]["arm_black"] == 1.25
  shares = chains.filter(like="at_least").loc["baseline"]
  assert shares.tolist() == [0.75, 0.5, 0.25, 0.25, 0.25]
  assert served.results.summary["successes"].tolist() == [1, 0]
  assert served.results.episodes["reached"][1] == "open_drawer;turn_on_led"
  table = served.results.tables["subtasks"].set_index(["condition", "subtask"])
  assert table.loc["baseline", "turn_on_led"].tolist()[:2] == [3, 2]
  assert not any("of its own" in note for note in served.results.notes)


def test_a_chain_without_names_still_has_a_length(policy):
  adapter = adapters.adapt(policy, "calvin")
  start = adapter.identify(fields(seq_idx=7))
  two = fields(success=False, completed_subtasks=2)
  assert adapter.reached(start, two) == ["subtask 1", "subtask 2"]
  with pytest.raises(errors.UserError, match="does not fit its 2"):
    adapter.reached(start, fields(success=True, completed_subtasks=2))


def test_simplerenv_gives_table_11(tmp_path, drawn):
  seen = clients.observation(["primary"], 0, (24, 32), masks=True)
  labels = flagged("table11", "--conditions")
  with serve("simpler_bridge", tmp_path, 1, conditions=labels, trials=1) as it:
    client = clients.VlaEval(it)
    for label in labels:
      for task in adapters.adapt(_Wide(7), "simpler_bridge").tasks:
        success = label == "baseline" or "spoon" in task.name
        client.play(
          {"task_name": task.name, "episode_idx": 0}, seen, 1, success
        )
  table = it.results.shown["masks_simpler_bridge"]
  assert len(table.rows) == 2 + 13
  assert table.rows[1] == ["target", *["marker"] * 4, ""]
  assert table.rows[4] == [
    "target_black",
    "0.0%",
    "0.0%",
    "100.0%",
    "0.0%",
    "25.0%",
  ]
  assert drawn["seen_simpler_bridge"]().axes[0].images


def test_robotwin_gives_figures_14_and_15(tmp_path, drawn):
  seen = clients.observation(["head_camera"], joint_state=np.zeros(14))
  windows = flagged("figure14", "--windows") + flagged("figure15", "--windows")
  sweeping = {"conditions": ["baseline", "gen_no_image"], "windows": windows}
  with serve("robotwin", tmp_path, 1, tasks=[1, 3], trials=2, **sweeping) as it:
    client = clients.VlaEval(it)
    entries = json.loads(it.client_config.read_text())["benchmarks"]
    assert len(entries) == 2 * 7  # A window of 3 around 1 is all layers.
    for entry in entries:
      name, label = map(entry["params"].get, ("task_name", "condition"))
      for seed in (100_004, 100_001):  # vla-eval's own class has no trials.
        success = name == "lift_pot" or label != "gen_no_image@1w1"
        client.play({"name": name, "seed": seed}, seen, 1, success)
    client.start({"name": "lift_pot", "seed": 7})
    assert "not in this sweep" in client.act(seen)["error"]
  assert set(it.results.episodes.query("trial == 1")["start"]) == {
    "seed 100001"
  }
  bell, pot = drawn["layers_by_task_robotwin"]().axes
  assert "click_bell" in bell.get_ylabel()
  for axes, rates in [(bell, [100, 0, 100]), (pot, [100] * 3)]:
    assert list(axes.containers[0].lines[0].get_ydata()) == rates


def test_a_policy_for_another_robot_is_refused(policies, tmp_path):
  with pytest.raises(errors.UserError, match="reads the camera second_wrist"):
    adapters.adapt(policies["two_arms"], "calvin")
  adapter = adapters.adapt(_Wide(7), "robotwin")
  options = dataclasses.replace(clients.LOCAL, policy_batch_size=1)
  with (
    pytest.raises(errors.UserError, match="have 7 values, and on robotwin"),
    server.openpi(adapter, options=options),
  ):
    pass
