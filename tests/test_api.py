"""`import vlatrace_jax as vt`: its names, `frames` and `run`."""

import copy
import dataclasses
import functools
import importlib
import inspect
import pathlib
import re
import subprocess
import sys

import jax
import numpy as np
from PIL import Image
import pytest

from tests import families
from tests import own
from tests import surface
from tests import toy
import vlatrace_jax as vt
from vlatrace_jax import layouts
from vlatrace_jax import open_loop
from vlatrace_jax import sites
from vlatrace_jax.interventions import base
from vlatrace_jax.runtime import querying

Role, UserError = vt.tokens.Role, vt.errors.UserError

ROOT = pathlib.Path(__file__).parents[1]
TABLES = (ROOT / "docs/api.md").read_text().split("## Every public name")[1]
LISTED = re.findall(r"`vt\.([\w.]+)`", TABLES[TABLES.index("|") :])
CAPTURE = ["prefix.resid_pre", "prefix.attention", "action.attention"]


def look_up(name):
  return functools.reduce(getattr, name.split("."), vt)


def test_the_import_loads_nothing_heavy_and_every_listed_name_is_found():
  program = f"""
import sys
import vlatrace_jax as vt
assert not {{"jax", "numpy", "mujoco"}} & set(sys.modules)
assert not hasattr(vt, "nothing") and "run" in dir(vt)
for name in {LISTED}:
  assert callable(eval("vt." + name)), name
"""
  subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_the_page_lists_every_public_name():
  assert {name.split(".")[0] for name in LISTED} == set(vt.__all__)
  listed = [look_up(name) for name in LISTED]
  for name in vt.__all__:
    if inspect.ismodule(module := getattr(vt, name)):
      for member in getattr(module, "__all__", ()):
        assert getattr(module, member) in listed, f"{name}.{member}"
  # These are only ever returned, so the page names the calls that give them.
  returned = ("extending.problems", "report.folders", "representations.study")
  for path, members in surface.PUBLIC.items():
    module = importlib.import_module(f"vlatrace_jax.{path}")
    for member in members.split() if path not in returned else ():
      assert getattr(module, member) in listed, f"{path}.{member}"


def test_a_suites_frames_are_its_episodes_first_observations():
  suite = toy.Suite()
  frames = vt.frames(suite, count=5)
  assert [frame.episode for frame in frames] == [0, 1, 2, 3, 4]
  environment = suite.open([0], physics="mujoco")
  for frame in frames:
    trial, task = divmod(frame.episode, 3)
    environment.reset(0, task, trial)
    observed = environment.observe([0], ["main", "wrist"])
    assert (frame.instruction, frame.step) == (suite.tasks[task].instruction, 0)
    np.testing.assert_array_equal(frame.images["wrist"], observed.images[0, 1])
    np.testing.assert_array_equal(frame.state, observed.state[0])
  episodes = [frame.episode for frame in vt.frames(suite, count=30, seed=1)]
  assert sorted(episodes) == list(range(30)) != episodes
  assert [frame.episode for frame in vt.frames(suite, seed=1)] == episodes[:3]


def test_the_tabletops_frames_follow_the_seed():
  first, again, other = (
    vt.frames("tabletop_goal", count=2, seed=seed)[1] for seed in (0, 0, 1)
  )
  np.testing.assert_array_equal(first.images["main"], again.images["main"])
  assert (first.images["main"] != other.images["main"]).any()
  assert "'wrist': uint8[64, 64, 3]" in repr(first)
  assert "'tabletop_goal': 5 tasks" in repr(vt.envs.load("tabletop_goal"))


def test_a_lists_frames_keep_their_order_and_their_text(tmp_path):
  lines = ["image,instruction,episode"]
  for row in range(5):
    Image.new("RGB", (6, 4), (row, 0, 0)).save(tmp_path / f"{row}.png")
    lines.append(f"{row}.png,lift {{}} {row},{7 + row // 3}")
  (file := tmp_path / "list.csv").write_text("\n".join(lines))

  def facts(frames):
    return [
      (
        frame.instruction,
        frame.images["main"][0, 0, 0],
        frame.episode,
        frame.step,
      )
      for frame in frames
    ]

  every = facts(vt.frames(file))
  assert every == [
    (f"lift {{}} {row}", row, *divmod(row, 3)) for row in range(5)
  ]
  two, three = (facts(vt.frames(file, count=count)) for count in (2, 3))
  assert len(two) == 2 and set(two) < set(three) < set(every)
  with pytest.raises(UserError, match=r"count=6.*from 1 to 5"):
    vt.frames(file, count=6)


@pytest.mark.parametrize(
  ("source", "options", "message"),
  [
    ("tabletop_gaol", {}, "Did you mean 'tabletop_goal'"),
    ("tabletop_goal", {"count": 0}, "count=0"),
    ("tabletop_goal", {"seed": -1}, "seed=-1"),
    ("tabletop_goal", {"cameras": "main"}, "must be a list"),
    ("tabletop_goal", {"cameras": ["side"]}, "side"),
    (toy.Suite(), {"count": 31}, "from 1 to 30"),
    ("absent.csv", {}, r"absent\.csv"),
  ],
)
def test_a_wrong_source_is_refused(source, options, message):
  with pytest.raises(UserError, match=message):
    vt.frames(source, **options)


@pytest.fixture(scope="module")
def frames():
  """The second has a longer prompt than the others."""
  return vt.frames(toy.Suite())


@pytest.fixture(scope="module")
def baseline(policy, frames):
  return vt.run(policy, frames, capture=CAPTURE)


def test_prompts_of_two_lengths_line_up_with_their_roles(
  policy, frames, baseline
):
  out, found = baseline, baseline.activations
  count = out.roles.shape[1]
  assert out.actions.shape == (3, 10, 7)
  assert found["prefix.resid_pre"].shape == (3, 3, count, 16)
  assert found["action.attention"].shape == (3, 10, 3, 4, 10, count + 10)
  assert (out.action_roles == Role.ACTION).all()
  assert "action.attention [3, 10, 3, 4, 10" in repr(out)
  assert "pi05, 3 layers of 4 heads" in repr(policy)
  for index, frame in enumerate(frames):
    words = out.tokens[index][out.roles[index] == Role.INSTRUCTION]
    assert re.sub(r"\W", "", "".join(words)) == frame.instruction.replace(
      " ", ""
    )
    attended = found["action.attention"][index].any(axis=(0, 1, 2, 3))
    assert attended.tolist() == (out.key_roles[index] != Role.PADDING).tolist()
  assert out.tokens[0, 5] == "<wrist_image 1>"

  alone = vt.run(policy, frames[:1], capture=CAPTURE)
  shorter = alone.roles.shape[1]
  assert shorter < count
  np.testing.assert_array_equal(alone.actions[0], out.actions[0])
  np.testing.assert_array_equal(
    alone.activations["prefix.attention"][0],
    found["prefix.attention"][0, ..., :shorter, :shorter],
  )


def test_noise_depends_on_the_seed_and_the_place_unless_it_is_given(
  policy, frames, baseline
):
  def actions(**options):
    return vt.run(policy, [frames[0]] * 2, capture=CAPTURE, **options).actions

  first, second = actions()
  np.testing.assert_array_equal(first, baseline.actions[0])
  assert np.abs(first - second).max() > 0.01
  assert np.abs(first - actions(seed=1)[0]).max() > 0.01
  seed = querying.noise_seed(0, suite="", task=0, trial=1, replan=0)
  noise = querying.noise(seed, policy.description.noise_shape)
  given = actions(noise=[noise, noise], seed=5)
  np.testing.assert_allclose(given, [second, second], atol=1e-5)


def test_labels_act_together_and_share_one_program(policy, frames, baseline):
  program = open_loop._actor_for(policy).program
  compiled = program._cache_size()
  for layer in range(3):
    labels = [f"gen_no_image@{layer}w1", "gen_no_text@allh1"]
    out = vt.run(policy, frames[:1], labels, capture=CAPTURE)
    weights = out.activations["action.attention"][0].sum(axis=(0, 3))
    on_images = weights[..., out.key_roles[0] == Role.MAIN_IMAGE].sum((1, 2))
    on_words = weights[..., out.key_roles[0] == Role.INSTRUCTION].sum((0, 2))
    assert np.flatnonzero(on_images == 0).tolist() == [layer]
    assert np.flatnonzero(on_words == 0).tolist() == [1]
    assert np.abs(out.actions[0] - baseline.actions[0]).max() > 1e-3
  assert program._cache_size() == compiled
  twin = copy.copy(policy)
  assert open_loop._actor_for(twin).policy is twin


@dataclasses.dataclass(frozen=True)
class Silence(base.Intervention):
  def identity(self):
    return None

  def on_forward(self, hooks):
    return hooks.with_edit(sites.Edit("action.head_out", keep=0.0))


def test_an_intervention_can_edit_a_site(policy, frames):
  """With no attention, the expert cannot tell two frames apart."""
  noise = np.ones((2, *policy.description.noise_shape))
  stateless = [frame.replace(state=None) for frame in frames[::2]]
  out = vt.run(policy, stateless, Silence(), noise=noise)
  np.testing.assert_array_equal(out.actions[0], out.actions[1])
  assert out.condition.startswith("Silence_")
  with pytest.raises(UserError, match="declares no sites"):
    vt.run(own.Policy(), frames, Silence())


@pytest.mark.parametrize("family", families.WRITERS)
def test_tokens_are_named_in_every_family(family, tmp_path):
  policy = vt.models.load(families.WRITERS[family](tmp_path))
  images = np.zeros((len(policy.description.cameras), 32, 32, 3), np.uint8)
  inputs = policy.prepare("open the drawer", images, np.zeros(8))
  layout = layouts.Layouts(policy)(inputs)
  names = layouts.token_names(policy, inputs, layout.roles)
  words = "".join(names[layout.roles == Role.INSTRUCTION])
  assert re.sub(r"\W", "", words) == "openthedrawer"

  def captures(weights):
    hooks = sites.none(policy.description.stack).replace(capture=sites.ALL)
    context, encoded = vt.policy.encode(policy, weights, inputs, hooks)
    noise = np.zeros(policy.description.noise_shape, np.float32)
    return encoded | vt.policy.decode(policy, weights, context, noise, hooks)[1]

  shapes = jax.eval_shape(captures, policy.weights)
  assert shapes["prefix.resid_pre"].shape[1] == len(layout.roles)
  assert shapes["action.attention"].shape[-2:] == (
    len(layout.action_roles),
    len(layout.key_roles),
  )


def test_a_users_policy_runs_but_cannot_capture_or_ignore_a_label():
  frames = vt.frames(own.Suite(), cameras=["main"])
  out = vt.run(own.Policy(), frames)
  assert len(out.actions) == len(frames) and out.roles is None
  with pytest.raises(UserError, match="declares no sites"):
    vt.run(own.Policy(), frames, capture=["prefix.resid_pre"])
  with pytest.raises(UserError, match="does not carry out gen_no_image"):
    vt.run(own.Policy(lambda blocked: blocked & False), frames, "gen_no_image")


RGB = np.zeros((8, 8, 3), np.uint8)


def frame_with(**images):
  return [vt.Frame("open the drawer", images)]


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"policy": "pi05-tiny"}, r"models\.load"),
    ({"frames": []}, "frames is empty"),
    ({"frames": "tabletop_goal"}, r"vt\.frames"),
    ({"frames": frame_with(main=RGB)[0]}, "Pass a list"),
    ({"frames": [{"main": RGB}]}, r"frames\[0\] is a dict"),
    ({"frames": frame_with()}, "has no images"),
    ({"frames": frame_with(main=RGB)}, "reads the camera 'wrist'"),
    ({"frames": frame_with(main=RGB, wrist=RGB / 255)}, "float64"),
    ({"condition": "gen_no_imag"}, "Did you mean"),
    ({"condition": "gen_no_image@3"}, "from 0 to 2"),
    ({"condition": "target_black"}, "needs instance masks"),
    ({"capture": ["resid_pre"]}, r"prefix\.resid_pre"),
    ({"noise": np.zeros((10, 9))}, r"shape \(3, 10, 9\)"),
    ({"noise": np.full((3, 10, 9), np.nan)}, "NaN"),
    ({"seed": 0.5}, r"seed=0\.5"),
  ],
)
def test_bad_input_to_run_is_refused(policy, frames, options, message):
  with pytest.raises(UserError, match=message):
    vt.run(**{"policy": policy, "frames": frames, **options})


def test_two_sizes_are_refused_by_a_policy_that_takes_one_array():
  with pytest.raises(UserError, match="to one size"):
    vt.run(vt.models.load("pi05-tiny"), frame_with(main=RGB, wrist=RGB[:4]))
