"""Perturbations of the scene, the images and the words; `vlatrace perturb`."""

import dataclasses
import itertools

import numpy as np
import pandas
import pytest
from scipy import ndimage

from tests import lerobot_datasets
from tests import toy
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import observations
from vlatrace_jax import sweep
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs import perturbing
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import perturbing as tabletop_perturbing
from vlatrace_jax.envs.tabletop import scene
from vlatrace_jax.experiments import cli
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import paraphrasing
from vlatrace_jax.probes import robustness
from vlatrace_jax.report import page
from vlatrace_jax.runs import study as study_lib

OF_THE_SCENE = task_lib.OF_THE_LOOK + task_lib.OF_THE_START


@pytest.fixture(scope="module")
def tiny():
  return models.load("pi05-tiny")


@pytest.fixture(scope="module")
def suite():
  return envs.load("tabletop_goal")


def parse(policy, label, suite=None, seed=0):
  resources = base.Resources(
    policies={suite.name if suite else "": policy},
    tasks=[(suite, [0, 1])] if suite else (),
    seed=seed,
  )
  return building.parse(label, policy.description.stack, resources)


def perturbed(spec, kind, severity, trial=0):
  added = task_lib.Perturbation(kind, severity, (0, 1, 2, trial))
  return dataclasses.replace(spec, perturbations=(added,))


@pytest.mark.parametrize("kind", robustness.KINDS)
def test_only_a_severity_of_0_shares_the_baselines_episodes(tiny, suite, kind):
  def digest(label):
    return parse(tiny, label, suite).digest

  assert digest(f"{kind}=0") == digest("baseline")
  assert digest(f"{kind}=0+target_black") == digest("target_black")
  assert digest(f"{kind}=.5") == digest(f"{kind}=0.50")
  labels = ["baseline", f"{kind}=0.01", f"{kind}=1", f"{kind}=1+gen_no_text"]
  assert len(set(map(digest, labels))) == 4


@pytest.mark.parametrize(
  ("label", "message"),
  [
    ("camera", "needs a severity"),
    ("camera=1.5", "not a severity"),
    ("noise=-1", "not a severity"),
    ("blur=nan", "not a severity"),
    ("light=1+light=0.5", "a condition of its own"),
    ("camera=1@steps3-", "whole episode"),
    ("patch=prefix.resid_pre:from=[camera=1]", "changes the scene"),
  ],
)
def test_a_bad_label_is_refused(tiny, suite, label, message):
  with pytest.raises(errors.UserError, match=message):
    parse(tiny, label, suite)


def test_a_suite_that_would_ignore_a_perturbation_refuses_it(policy, tmp_path):
  with pytest.raises(errors.UserError, match="cannot carry out camera=1"):
    sweep.run(
      policy,
      toy.Suite(),
      conditions=["camera=1"],
      trials=1,
      output_dir=tmp_path,
    )


def test_a_draw_depends_on_the_seed_task_and_trial_alone(tiny, suite):
  def draw(label="camera=1", seed=0, task=0, trial=0):
    spec = parse(tiny, label, suite, seed).task_spec(suite, task, trial)
    return spec.perturbation("camera").rng().random()

  assert draw() == draw("light=1+camera=0.2+gen_no_image")
  assert len({draw(), draw(seed=1), draw(task=1), draw(trial=1)}) == 4


def test_a_moved_camera_keeps_its_table_in_view():
  position, frame = np.array([0.0, -1, 1]), perturbing.rotation([1, 0, 0], 0.8)
  aim = position - frame[:, 2] / frame[2, 2]
  for trial, severity in itertools.product(range(20), (0, 0.5, 1)):
    camera = task_lib.Perturbation("camera", severity, (trial,))
    moved, turned = perturbing.camera_pose(camera, position, frame, 0)
    back = (moved - aim) / np.linalg.norm(moved - aim)
    assert back @ turned[:, 2] == pytest.approx(
      np.cos(np.radians(5 * severity))
    )
    swing = np.degrees(np.arccos(min(1, back @ frame[:, 2])))
    assert 15 * severity <= swing <= 40 * severity + 1e-4


@pytest.mark.parametrize("name", ["tabletop_spatial", "tabletop_long"])
def test_the_tabletop_moves_by_the_stated_distances(name):
  suite = envs.load(name)
  for task, trial in itertools.product(range(5), range(20)):
    start, spec = suite.start(task, trial), suite.brief(task)
    moved = tabletop_perturbing.move(
      start, perturbed(spec, "objects", 1, trial)
    )
    shifts = np.vstack(
      [
        scene.object_positions(moved.qpos - start.qpos)[:, :2],
        moved.places - start.places,
      ]
    )
    # As one, so that "the cube next to the ball" stays true.
    np.testing.assert_allclose(shifts, shifts[[0] * 6], atol=1e-6)
    assert np.linalg.norm(shifts[0]) == pytest.approx(0.06, abs=1e-6)

    spec = perturbed(spec, "start_pose", 1, trial)
    moved = tabletop_perturbing.move(start, spec)
    x, y, z, yaw = arm.pose(moved.qpos) - arm.pose(start.qpos)
    assert (np.hypot(x, y), z, abs(yaw)) == pytest.approx(
      (0.12, 0, np.radians(30)), abs=1e-5
    )
    assert (moved.qpos[4:] == start.qpos[4:]).all()


def test_the_tabletops_images_and_masks_follow_each_perturbation(suite):
  environment = suite.open([0], physics="mujoco", slots=2)

  def observe(spec):
    environment.reset(0, 0, 0, spec)
    environment.reset(1, 0, 0)
    return environment.observe([0, 1], scene.CAMERAS, masks=True)

  usual = observe(suite.brief(0))
  for kind in OF_THE_SCENE:
    nothing = observe(perturbed(suite.brief(0), kind, 0))
    assert np.abs(1.0 * nothing.images - usual.images).mean() < 0.01
    seen = observe(perturbed(suite.brief(0), kind, 1))
    assert (seen.images[1] == usual.images[1]).all()  # Its neighbour.
    assert (seen.images[0, 0] != usual.images[0, 0]).any()
    keeps_masks = (seen.masks == usual.masks).all()
    assert keeps_masks == (kind in ("light", "colour")) or kind == "distractors"
    if kind == "camera":
      assert (seen.images[0, 1] == usual.images[0, 1]).mean() > 0.999
      red, green, _ = np.moveaxis(1.0 * seen.images[0, 0], -1, 0)
      is_red_cube = seen.masks[0, 0] == scene.INSTANCES.index("cube_1")
      assert is_red_cube.any()
      assert (is_red_cube == (red > 4 * green)).all()
  assert (observe(suite.brief(0)).images == usual.images).all()


def test_noise_and_blur_have_their_stated_sizes(tiny):
  def show(label, image, replan=0):
    frame = observations.Frame("", {"main": image, "wrist": image})
    return parse(tiny, label).show(frame, base.Scene((0, 1, 2, 3, replan)))

  grey = np.full((100, 150, 3), 128, np.uint8)
  main, wrist = show("noise=0.25", grey).images.values()
  assert (main.mean(), main.std()) == pytest.approx((128, 16), abs=0.3)
  assert (main != wrist).any()
  assert (main != show("noise=0.25", grey, replan=1).images["main"]).any()

  grey[40:60, 60:90] = 255
  blurred = show("blur=1", grey).images["main"]
  assert (blurred == show("blur=1", grey, replan=1).images["main"]).all()
  errors_by_stretch = [
    np.abs(ndimage.gaussian_filter(1.0 * grey, (4 * s, 4 / s, 0)) - blurred)
    for s in 1.4 ** np.linspace(-1, 1, 80)
  ]
  assert min(error.max() for error in errors_by_stretch) < 1


@pytest.mark.parametrize("label", ["noise=0.5", "blur=0.5"])
def test_the_device_corrupts_an_image_as_the_host_does(tiny, label):
  images = np.random.default_rng(0).integers(
    256, size=(2, 64, 64, 3), dtype="u1"
  )
  condition, seeded = parse(tiny, label), base.Scene((0, 1, 2, 3, 4))
  function, arguments = condition.device_edit(seeded)
  frame = observations.Frame.from_stacked("", scene.CAMERAS, images)
  on_host = condition.show(frame, seeded).stacked(scene.CAMERAS)
  assert (function(images, None, arguments) == on_host).all()


def paraphrase(text, severity, trial=0, replan=0):
  seeded = base.Scene((0, 1, 2, trial, replan))
  drawn = paraphrasing.Paraphrase(severity).for_episode(seeded)
  return drawn.on_instruction(text)


def test_a_paraphrase_differs_and_keeps_the_words_that_choose_a_thing():
  choosing = "left right middle front back bottom black white red yellow"
  for trial, text in enumerate(catalog.all_instructions()):
    for severity in (0.01, 0.5, 1):
      reworded = paraphrase(text, severity, trial)
      assert reworded != text
      assert reworded == paraphrase(text, severity, trial, replan=9)
      for word in choosing.split():
        assert reworded.count(word) == text.count(word), reworded


def test_a_paraphrase_keeps_a_sentences_form():
  text = "Close the cabinet on the left, close to the Mug."
  assert {paraphrase(text, 1, trial) for trial in range(40)} == {
    frame.format("shut the cupboard on the left, close to the cup")
    for frame in ("Please {}.", "Could you {}.", "Now {}.")
  } | {"Shut the cupboard on the left, close to the cup for me."}
  assert paraphrase(None, 1) is None


@pytest.fixture
def no_figures(monkeypatch):
  def draw(folder, figure, written):
    figure.draw()
    return []

  monkeypatch.setattr(page, "_save_figure", draw)


@pytest.mark.slow
def test_perturb_reports_success_against_severity(
  tmp_path, monkeypatch, no_figures
):
  told = set()
  reword = paraphrasing.Paraphrase.on_instruction

  def run(folder, *more):
    small = ["--tasks=0", "--trials=2", f"--output_dir={folder}"]
    assert cli.main(["perturb", *small, *more]) == 0
    table = pandas.read_csv(folder / "episodes.csv")
    return table.set_index(["condition", "trial"])[["steps", "hand_x"]]

  def spy(self, instruction):
    if self.episode[-1] == 0:
      told.add(reword(self, instruction))
    return reword(self, instruction)

  monkeypatch.setattr(paraphrasing.Paraphrase, "on_instruction", spy)
  episodes = run(tmp_path / "all", "--severities=0,1")
  points = pandas.read_csv(tmp_path / "all/robustness.csv")
  rates = points.pivot(index="perturbation", columns="severity", values="rate")
  assert sorted(rates.index) == sorted(robustness.KINDS)
  assert (rates[0] == 1).all()
  assert rates.loc["colour", 1] == 0
  for kind in robustness.KINDS:
    assert episodes.loc[f"{kind}=0"].equals(episodes.loc["baseline"])
    assert not episodes.loc[f"{kind}=1"].equals(episodes.loc["baseline"])
  (text,) = told - {"put the red cube on the plate"}
  assert text in (tmp_path / "all/report.html").read_text()

  # Among other neighbours, and with a mask, which takes its images to the host.
  again = ["camera=1", "noise=1", "objects=1"]
  both = "noise=1+camera=1+target_black"
  others = run(tmp_path / "some", f"--conditions={','.join(again)},{both}")
  assert others.loc[again].equals(episodes.loc[again])


def test_perturb_defaults_to_every_kind_at_three_severities():
  study = study_lib.Study(output_dir="unused")
  assert len(robustness.Robustness().with_defaults(study).conditions) == 28


@pytest.mark.parametrize(
  ("label", "point"),
  [
    ("camera=0.5", ("camera", 0.5, "")),
    ("gen_no_image+blur=1", ("blur", 1, "gen_no_image")),
    ("camera=1+light=1", None),
    ("noise=1@after_grasp", None),
    ("noise=1+gen_no_image@2w1", None),
    ("target_black", None),
  ],
)
def test_a_labels_place_on_a_curve(label, point):
  assert robustness.curve_point(label) == point


@pytest.mark.parametrize(
  ("flag", "message"),
  [
    ("--severities=2", "not a severity"),
    ("--perturbations=color", "colour"),
    ("--conditions=blur=1 --severities=1", "replaces"),
  ],
)
def test_perturb_refuses_bad_flags(tmp_path, capsys, flag, message):
  assert cli.main(["perturb", *flag.split(), f"--output_dir={tmp_path}"]) == 2
  assert message in capsys.readouterr().err


@pytest.mark.slow
def test_perturb_runs_open_loop_on_a_dataset(
  tiny, suite, tmp_path, capsys, no_figures
):
  episodes = lerobot_datasets.rolled_out(tiny, suite, trials=1)
  data = lerobot_datasets.write(tmp_path / "data", episodes)
  flags = [
    f"--data={data}",
    "--sample_count=16",
    f"--output_dir={tmp_path}/run",
  ]
  assert cli.main(["perturb", *flags, "--perturbations=camera"]) == 2
  assert "cannot be run on a dataset" in capsys.readouterr().err
  assert cli.main(["perturb", *flags, "--severities=0,0.25,1"]) == 0
  table = pandas.read_csv(tmp_path / "run/effects.csv", index_col="condition")
  for kind in ("noise", "blur", "paraphrase"):
    none, mild, severe = table["moved"][[f"{kind}={s}" for s in (0, 0.25, 1)]]
    assert 0 == none < mild < severe
