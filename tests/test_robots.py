"""A policy's robot comes from its checkpoint: cameras, widths and scaling."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from safetensors import numpy as safetensors_numpy

from tests import families
from tests import lerobot_checkpoints
from tests import toy
import vlatrace_jax as vt
from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import robot
from vlatrace_jax import tokens
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.models.pi05 import pi0_network
from vlatrace_jax.models.pi05 import synthetic
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import planning
from vlatrace_jax.runs import study

Role = tokens.Role
step = lerobot_checkpoints.step

BASE_CAMERAS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
SO101 = {
  "cameras": BASE_CAMERAS,
  "rename": dict(zip(("top", "gripper", "side"), BASE_CAMERAS, strict=True)),
  "widths": (6, 6),
}
STATE = np.array([-0.2, 0.0, 1.17, 3.14, 0.0, -0.09, 0.039, -0.039])
LIBERO_STATE = [STATE - 0.2, STATE + 0.2]


@pytest.fixture
def load(tmp_path):
  def load(options=None, **changes):
    folder = tmp_path / str(len(list(tmp_path.iterdir())))
    lerobot_checkpoints.write(folder, **changes)
    return vt.models.load(folder, **options or {})

  return load


def image(seed, height=8, width=8):
  rng = np.random.default_rng(seed)
  return rng.integers(0, 256, (height, width, 3), np.uint8)


def extremes(policy, state=STATE):
  """Returns what the robot gets for the network's outputs -1 and 1."""
  return policy.to_env(np.outer([-1, 1], np.ones(32)), state)


def caveats(policy):
  """Returns what a sweep on the tabletop would say of its statistics."""
  suite = vt.envs.load("tabletop_goal")
  asked = study.Study(conditions=["baseline"], tasks=[0], output_dir="unused")
  opened = opening.OpenedStudy(asked, policy=policy, suites=[suite])
  plan = planning.prepare(opened, stored={})
  return [text for text in plan.caveats(plan.suites[0], 0) if "policy" in text]


@pytest.mark.parametrize("family", ["pi05", "pi0"])
def test_each_camera_is_read_at_its_own_size_and_has_its_own_role(load, family):
  policy = load(family=family, **SO101)
  described = policy.description
  assert described.cameras == ("top", "gripper", "side")
  assert (described.robot.state_width, described.robot.action_width) == (6, 6)
  images = {"side": image(0, 6, 9), "top": image(1, 12), "gripper": image(2)}
  frames = [
    vt.Frame("open the drawer", images | changed, np.zeros(6))
    for changed in ({}, {"side": image(3, 6, 9)}, {"top": image(4, 12)})
  ]
  noise = np.ones((3, *described.noise_shape))

  def moved(label):
    out = vt.run(policy, frames, label, noise=noise)
    assert out.actions.shape == (3, 4, 6)
    assert out.roles[0, :12:4].tolist() == list(tokens.NUMBERED_CAMERAS[:3])
    return (
      np.abs(out.actions[1:] - out.actions[0]).max((1, 2)) > 1e-6
    ).tolist()

  assert moved("baseline") == [True, True]
  hidden = "action:side+text:side+top:side+gripper:side"
  if family == "pi0":  # Its state token relays the images.
    assert moved(hidden) == [True, True]
    hidden += "+proprio:side"
  assert moved(hidden) == [False, True]


def test_a_camera_goes_by_any_of_its_names_in_a_label(load):
  stack = load(**SO101).description.stack
  names = ("gripper", "left_wrist_0_rgb", "camera_2")
  digests = {knockout.named(f"action:{name}", stack).digest() for name in names}
  assert len(digests) == 1
  with pytest.raises(errors.UserError, match="Did you mean 'side'"):
    knockout.named("action:sied", stack)
  with pytest.raises(errors.UserError, match=r"block nothing.* gripper, "):
    knockout.named("action:wrist", stack)


@pytest.mark.parametrize(
  ("cameras", "rename", "expected"),
  [
    (("image", "image2", "empty_camera_0"), {}, ("main", "wrist")),
    (("image",), {}, ("main",)),
    (("wrist_image", "image"), {}, ("wrist", "main")),
    (
      ("camera1", "camera2"),
      {"wrist_image": "camera1", "image": "camera2"},
      ("wrist", "main"),
    ),
    (
      ("image", "image2"),
      {"image2": "image", "image": "image2"},
      ("wrist", "main"),
    ),
    (BASE_CAMERAS, {"image": "base_0_rgb", "image2": "hand_0_rgb"}, ("main",)),
    (("image", "camera2"), {"image2": "camera2"}, ("main", "wrist")),
    (("top", "wrist", "side"), {}, ("top", "wrist", "side")),
  ],
)
def test_cameras_of_liberos_shape_are_fed_as_in_training(
  load, cameras, rename, expected
):
  policy = load(cameras=cameras, rename=rename)
  described = policy.description
  assert described.cameras == expected
  assert (
    described.stack.cameras[expected[0]] == tokens.camera_roles(expected)[0]
  )
  recorded = {new: old for old, new in rename.items()}
  images = {
    recorded.get(name, name): image(seed) for seed, name in enumerate(cameras)
  }
  fed = policy_lib.images_of(vt.Frame("", images), described)
  np.testing.assert_array_equal(fed, [*map(image, range(len(expected)))])


def test_statistics_tell_which_of_a_base_models_cameras_were_there(
  load, caplog
):
  means = {
    f"observation.images.{name}.mean": np.zeros(3) for name in BASE_CAMERAS[:2]
  }
  policy = load(cameras=BASE_CAMERAS, statistics=means)
  assert policy.description.cameras == ("main", "wrist")
  assert "lists right_wrist_0_rgb" in caplog.text


def test_an_older_folder_keeps_the_cameras_that_it_began_with(load):
  policy = load(cameras=("image2", "image"))
  assert policy_lib.resuming(policy, policy.description.settings) is policy
  stored = load().description.settings
  resumed = policy_lib.resuming(policy, stored).description
  assert (resumed.cameras, resumed.settings) == (("main", "wrist"), stored)
  assert "stays main,wrist" in resumed.origins[policy_lib.KEPT_DEFAULTS]


def test_a_policy_of_another_shape_is_refused_with_both_shapes(load):
  message = (
    "top, gripper, side, 6 state values and 6 action values.* "
    "main, wrist, 8 state values and 7 action values"
  )
  with pytest.raises(errors.UserError, match=message):
    caveats(load(**SO101))


def test_relative_actions_get_the_state_added_but_for_excluded_joints(load):
  relative = step(
    "relative_actions_processor",
    enabled=True,
    exclude_joints=["gripper"],
    action_names=["pan.pos", "Gripper.pos", "lift.pos"],
  )
  absolute = step("absolute_actions_processor", enabled=True)
  policy = load(widths=(3, 3), before=[relative], after=[absolute])
  np.testing.assert_allclose(
    extremes(policy, np.array([10, 20, 30])), [[9, -1, 29], [11, 1, 31]]
  )
  with pytest.raises(errors.UserError, match="all enabled and in this order"):
    load(before=[relative])


def test_a_constant_value_of_the_state_is_normalized_to_zero(load):
  statistics = {"observation.state.std": [0] + [2] * 7}
  policy = load(family="pi0", mode="MEAN_STD", statistics=statistics)
  inputs = policy.prepare("", [image(0)] * 2, [0.5] + [4.5] * 7)
  np.testing.assert_allclose(inputs.state, [0] + [2] * 7 + [0], atol=1e-6)


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"before": [step("image_crop_resize_processor")]}, "image_crop_resize"),
    ({"after": [{"class": "mine.Smooth"}]}, "mine.Smooth"),
    ({"cameras": tuple("abcdefghi")}, "at most 8"),
    ({"options": {"camera_names": "top,top"}}, "each camera once"),
    ({"options": {"gripper": "zero_opens"}}, "goes from -1 to 1"),
    ({"type": "pi0"}, "weights are those of pi05"),
  ],
)
def test_what_cannot_be_followed_is_refused(load, changes, message):
  with pytest.raises(errors.UserError, match=message):
    load(**changes)


def test_images_that_are_scaled_by_statistics_are_refused(tmp_path):
  statistics = {"observation.images.image.mean": np.zeros(3)}
  folder = lerobot_checkpoints.write(tmp_path / "a", statistics=statistics)
  file = folder / "policy_preprocessor.json"
  file.write_text(
    file.read_text().replace('"STATE"', '"VISUAL": "MEAN_STD", "STATE"')
  )
  with pytest.raises(errors.UserError, match="IDENTITY for VISUAL"):
    vt.models.load(folder)


def test_a_gripper_from_zero_to_one_is_marked_until_it_is_converted(load):
  statistics = {"action.q01": [-1] * 6 + [0]}
  assert not caveats(load())
  (caveat,) = caveats(load(statistics=statistics))
  assert "gripper between 0 and 1" in caveat
  for meaning, commands in [("zero_closes", [1, -1]), ("zero_opens", [-1, 1])]:
    policy = load({"gripper": meaning}, statistics=statistics)
    assert extremes(policy)[:, 6].tolist() == commands
    assert policy.description.settings["gripper"] == meaning
    assert not caveats(policy)


def test_a_lerobot_adapter_is_merged_into_its_base(tmp_path):
  base = lerobot_checkpoints.write(tmp_path / "base")
  tuned = lerobot_checkpoints.write(tmp_path / "tuned", use_peft=True)
  (tuned / "model.safetensors").unlink()
  stored = safetensors_numpy.load_file(base / "model.safetensors")
  rows, columns = stored["action_in_proj.weight"].shape
  down = np.linspace(-1, 1, 2 * columns, dtype="f").reshape(2, columns)
  up = np.linspace(0, 1, rows * 2, dtype="f").reshape(rows, 2)
  adapter = {
    "action_in_proj.lora_A.weight": down,
    "action_in_proj.lora_B.weight": up,
    "action_out_proj.bias": np.ones(columns, "f"),  # One of `modules_to_save`.
  }
  safetensors_numpy.save_file(
    {f"base_model.model.model.{name}": adapter[name] for name in adapter},
    tuned / "adapter_model.safetensors",
  )
  config = {"r": 2, "lora_alpha": 6, "base_model_name_or_path": "/nowhere"}
  (tuned / "adapter_config.json").write_text(json.dumps(config))
  with pytest.raises(errors.UserError, match="base_checkpoint"):
    vt.models.load(tuned)
  weights = vt.models.load(tuned, base_checkpoint=base).weights
  expected = stored["action_in_proj.weight"] + 3 * up @ down
  np.testing.assert_allclose(
    weights.action_in.kernel[...], expected.T, atol=1e-6
  )
  np.testing.assert_array_equal(weights.action_out.bias[...], 1)


def test_pi0_from_lerobot_reads_its_text_as_it_is_and_cuts_it(load, caplog):
  policy = load(family="pi0", tokenizer_max_length=12)

  def prompt(text):
    inputs = policy.prepare(text, [image(0)] * 2, STATE)
    ids = inputs.token_ids[inputs.text_roles != Role.PADDING]
    return policy._tokenizer._pieces.decode(ids.tolist()), len(ids)

  assert prompt("open_it ")[0] == prompt("open_it \n")[0] == "open_it \n"
  text, length = prompt("open the drawer " * 9)
  assert length == 12 and text.startswith("open the drawer")
  assert "reads only the first 12" in caplog.text


@pytest.fixture(scope="module")
def pi0_step(tmp_path_factory):
  config = dataclasses.replace(toy.CONFIG, action_width=16)
  folder = tmp_path_factory.mktemp("step")
  sentences = catalog.all_instructions()
  synthetic.write(folder, pi0_network.Config(**vars(config)), sentences)
  return folder


def statistics_file(folder, state, actions):
  """Writes openpi's statistics, given the two ends of each."""

  def entry(ends):
    low, high = np.array(ends, float)
    mean, deviation = (low + high) / 2, (high - low) / 2
    values = {"q01": low, "q99": high, "mean": mean, "std": deviation}
    return {name: array.tolist() for name, array in values.items()}

  file = folder / "norm_stats.json"
  file.write_text(
    json.dumps(
      {"norm_stats": {"state": entry(state), "actions": entry(actions)}}
    )
  )
  return file


def unit(width, padding=0):
  return np.pad(np.outer([-1, 1], np.ones(width)), [(0, 0), (0, padding)])


def test_pi0_libero_scales_by_moments_and_adds_the_pose(pi0_step):
  policy = vt.models.load(pi0_step, openpi_config="pi0_libero")
  assert policy.description.family == "pi0"
  assert policy.description.noise_shape[0] == 50
  np.testing.assert_allclose(
    extremes(policy)[1], [*STATE[:6] + 0.2, 1], atol=1e-5
  )
  inputs = policy.prepare("", [image(0)] * 2, STATE)
  np.testing.assert_allclose(inputs.state[:8], (STATE - 1.5) / 1.2, atol=1e-5)
  assert policy.roles(inputs)[-51:-49].tolist() == [Role.PROPRIO, Role.ACTION]
  with pytest.raises(errors.UserError, match="those of pi0, and its config"):
    vt.models.load(pi0_step, openpi_config="pi05_libero")


def test_an_aloha_is_converted_as_openpi_converts_it(pi0_step, tmp_path):
  file = statistics_file(tmp_path, unit(14, padding=18), unit(14, padding=18))
  policy = vt.models.load(pi0_step, openpi_config="pi0_aloha", norm_stats=file)
  assert policy.description.cameras[0] == "cam_high"
  # The expected values are what openpi's ALOHA transforms return.
  state = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.5] * 2)
  given = policy.prepare("", [image(0)] * 3, state).state
  np.testing.assert_allclose(
    given[:14], [0.1, -0.2, -0.3, 0.4, 0.5, 0.6, -0.140056] * 2, atol=1e-5
  )
  np.testing.assert_allclose(
    extremes(policy, state)[1],
    [1.1, -0.8, -0.7, 1.4, 1.5, 1.6, 1.026795] * 2,
    atol=1e-5,
  )


def test_openpis_other_robots_come_from_a_preset_or_from_flags(
  checkpoint, tmp_path
):
  file = statistics_file(tmp_path, unit(8), unit(8))
  droid = toy.load_policy(
    checkpoint, openpi_config="pi05_droid", norm_stats=file
  )
  assert droid.description.cameras == (
    "exterior_image_1_left",
    "wrist_image_left",
  )
  assert droid.description.noise_shape[0] == 15

  file = statistics_file(tmp_path, unit(4, padding=28), unit(4, padding=28))
  with pytest.raises(errors.UserError, match=r"4 values, not 8.*camera_names"):
    toy.load_policy(checkpoint, norm_stats=file)
  own = toy.load_policy(
    checkpoint, norm_stats=file, camera_names="down,ahead", delta_mask="3,-1"
  )
  assert own.description.robot == robot.Robot.of_widths(
    ["down", "ahead"], state=4, actions=4
  )
  np.testing.assert_allclose(
    extremes(own, np.arange(4))[1], [1, 2, 3, 1], atol=1e-5
  )


@pytest.mark.parametrize("trained_with", [False, True])
def test_statistics_reveal_a_wrong_delta_transform(
  checkpoint, tmp_path, trained_with
):
  actions = unit(7) - trained_with * np.append(STATE[:6], 0)
  file = statistics_file(tmp_path, LIBERO_STATE, actions)
  right, wrong = (
    toy.load_policy(checkpoint, norm_stats=file, extra_delta_transform=chosen)
    for chosen in (trained_with, not trained_with)
  )
  assert not caveats(right)
  assert "extra_delta_transform" in caveats(wrong)[0]


def test_an_openvla_adapter_opens_on_its_base(tmp_path):
  base, tuned = families.write_openvla(tmp_path / "base"), tmp_path / "tuned"
  tuned.mkdir()
  module = "base_model.model.language_model.model.layers.0.mlp.down_proj"
  language = families.PRISMATIC.language
  safetensors_numpy.save_file(
    {
      f"{module}.lora_A.weight": np.ones((1, language.mlp_width), "f"),
      f"{module}.lora_B.weight": np.ones((language.width, 1), "f"),
    },
    tuned / "adapter_model.safetensors",
  )
  config = {"r": 1, "lora_alpha": 2, "base_model_name_or_path": str(base)}
  (tuned / "adapter_config.json").write_text(json.dumps(config))
  with pytest.raises(errors.UserError, match="norm_stats"):
    vt.models.load(tuned).for_suite("libero_spatial")
  after, before = (
    vt.models.load(folder).weights.backbone.language.down[...]
    for folder in (tuned, base)
  )
  np.testing.assert_allclose((after - before)[0], 2, atol=1e-6)
  np.testing.assert_array_equal(after[1:], before[1:])
  with pytest.raises(errors.UserError, match="folder above it"):
    vt.models.load(shutil.move(tuned, tmp_path / "lora_adapter"))

  (base / "constants.py").write_text("NUM_ACTIONS_CHUNK = 8")
  with pytest.raises(errors.UserError, match="OFT with discrete actions"):
    vt.models.load(base)


def test_xvla_with_auto_actions_deals_in_the_datasets_values(tmp_path):
  folder = families.write_xvla(tmp_path / "xvla")
  settings = json.loads((folder / "config.json").read_text())
  cameras = {f"observation.images.{name}": {"type": "VISUAL"} for name in "ab"}
  settings |= {
    "action_mode": "auto",
    "input_features": {
      "observation.state": {"type": "STATE", "shape": [12]},
      **cameras,
    },
    "output_features": {"action": {"type": "ACTION", "shape": [12]}},
  }
  (folder / "config.json").write_text(json.dumps(settings))
  policy = vt.models.load(folder)
  assert not policy.description.absolute_actions
  state, images = np.arange(12), {"a": image(0, 64, 64), "b": image(1, 9)}
  inputs = policy.prepare("open", [*images.values()], state)
  np.testing.assert_array_equal(inputs.state, np.pad(state, (0, 8)))

  # With no weights but its last bias, it predicts that bias as it is.
  last, bias = policy.weights.action_out, np.linspace(-3, 3, 20, dtype="f")
  last.kernel[...], last.bias[...] = 0 * last.kernel[...], bias
  out = vt.run(policy, [vt.Frame("open", images, state)], "action:b")
  np.testing.assert_allclose(out.actions[0], [bias[:12]] * 4, atol=1e-6)
  assert {Role.CAMERA_1, Role.CAMERA_2} < set(out.key_roles[0].tolist())


@pytest.mark.parametrize("family", ["openvla_oft", "xvla"])
def test_two_wrists_share_a_role_only_in_an_older_folder(tmp_path, family):
  folder = families.WRITERS[family](tmp_path / family)
  if family == "xvla":
    policy, state = vt.models.load(folder).for_suite("robotwin"), np.zeros(20)
  else:
    policy, state = vt.models.load(folder, camera_count=3), STATE
  stored = dict(policy.description.settings)
  assert policy_lib.resuming(policy, stored) is policy
  del stored["second_wrist_role"]
  older = policy_lib.resuming(policy, stored)
  assert older.description.settings == stored
  inputs = policy.prepare("open", [image(0)] * 3, state)
  now, before = (model.roles(inputs) for model in (policy, older))
  assert (now == Role.CAMERA_3).sum() == (now == Role.WRIST_IMAGE).sum() > 0
  np.testing.assert_array_equal(
    before, np.where(now == Role.CAMERA_3, Role.WRIST_IMAGE, now)
  )
  for model, role in [(policy, Role.CAMERA_3), (older, Role.WRIST_IMAGE)]:
    blocked = knockout.named(
      "action:second_wrist", model.description.stack
    ).blocked
    assert np.flatnonzero(blocked[0, 0, Role.ACTION]).tolist() == [role]
