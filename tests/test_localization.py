"""The localization kernels, the patch grid, and recording attention."""

import contextlib
import dataclasses
import json

import jax
import numpy as np
import pytest

from tests import families
from tests import libero_files
from tests import toy
from vlatrace_jax import env
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import localization
from vlatrace_jax import models
from vlatrace_jax import observations
from vlatrace_jax import patches
from vlatrace_jax import sweep
from vlatrace_jax import tokens
from vlatrace_jax.probes.attention import sections as attention_sections
from vlatrace_jax.probes.attention import tables as attention_tables
from vlatrace_jax.report import overlays
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import recording
from vlatrace_jax.storage import store

KERNELS = (localization.mass, localization.iou, localization.hit)
INSTANCES = ("background", "gripper", "first", "second")


def equations(heatmap, mask):
  heatmap = heatmap.astype(float)
  high = heatmap >= np.quantile(heatmap, 0.9)
  overlap = (high & mask).sum() / (high | mask).sum() if mask.any() else np.nan
  return heatmap[mask].sum() / heatmap.sum(), overlap, mask[heatmap.argmax()]


@pytest.mark.parametrize("count", [1, 2, 11, 49, 256])
def test_the_kernels_are_the_papers_equations(count):
  rng = np.random.default_rng(count)
  heatmaps = rng.random((4, 30, count), np.float32)
  heatmaps[1] = rng.integers(1, 5, (30, count))  # Ties.
  heatmaps[2] = 1 + 1e-7 * rng.integers(0, 9, (30, count))  # Neighbours.
  heatmaps[3] = 0.5
  masks = rng.random((30, count)) < np.linspace(0, 1, 30)[:, None]
  expected = [[*map(equations, each, masks)] for each in heatmaps]
  found = np.stack([jax.jit(it)(heatmaps, masks) for it in KERNELS], axis=-1)
  np.testing.assert_allclose(found, expected, atol=1e-6)
  assert np.isnan(found[:, 0, 1]).all() and not found[:, 0, ::2].any()


def test_a_heatmap_that_points_nowhere_has_no_score():
  for heatmap in ([0.0, 0, 0], [1, np.nan, 0]):
    assert np.isnan([it(heatmap, [True, False, True]) for it in KERNELS]).all()
  with pytest.raises(errors.UserError, match="same number of patches"):
    localization.mass(np.ones(4), np.ones(1))


def test_chance_is_the_mean_over_shuffles():
  rng = np.random.default_rng(0)
  heatmap, mask = rng.random(64) ** 4, np.arange(64) < 9
  shuffled = rng.permuted(np.tile(heatmap, (40_000, 1)), axis=1)
  means = [it(shuffled, mask).mean() for it in KERNELS]
  np.testing.assert_allclose(localization.chance(heatmap, mask), means, 0.04)


def test_by_area_a_small_object_is_never_missed():
  geometry, found = patches.Geometry(16), []
  for top, left in np.random.default_rng(0).integers(0, 244, (400, 2)):
    mask = np.zeros((256, 256), np.uint8)
    mask[top : top + 12, left : left + 12] = 1
    found.append(geometry.assign(mask, 2, "main")[:, 1].any(axis=-1))
  by_area, by_pixel = np.mean(found, axis=0)
  assert by_area == 1 and 0.4 < by_pixel < 0.56


@pytest.fixture(scope="module", params=["pi05", *families.WRITERS])
def fine(request, tmp_path_factory):
  """A policy with the real number of patches."""
  folder = tmp_path_factory.mktemp("fine") / "step"
  with pytest.MonkeyPatch.context() as patch:
    if request.param == "pi05":
      vision = dataclasses.replace(toy.CONFIG.vision, grid=16)
      patch.setattr(
        toy, "CONFIG", dataclasses.replace(toy.CONFIG, vision=vision)
      )
      return toy.load_policy(toy.write_checkpoint(folder))
    if request.param == "xvla":
      return models.load(families.write_xvla(folder, image_size=224))
    if request.param == "smolvla":
      return models.load(families.write_smolvla(folder, grid=8))
    towers = {
      name: dataclasses.replace(getattr(families.PRISMATIC, name), grid=16)
      for name in ("dino", "siglip")
    }
    prismatic = dataclasses.replace(families.PRISMATIC, **towers)
    patch.setattr(families, "PRISMATIC", prismatic)
    return models.load(families.WRITERS[request.param](folder))


@pytest.mark.parametrize("shape", [(256, 256), (192, 256)])
def test_a_marker_lands_in_one_patch_of_image_mask_and_heatmap(fine, shape):
  described, actor = fine.description, acting.Actor(fine)
  geometry, cameras = described.patches, described.cameras
  side = geometry.grid
  # Near a corner, where forgetting a crop would be off by a patch.
  top, left = 33, 221
  for index, camera in enumerate(cameras):
    masks = np.zeros((len(cameras), *shape), np.uint8)
    masks[index, top - 1 : top + 2, left - 1 : left + 2] = 2
    plain, marked = (
      fine.prepare("lift", np.stack([it] * 3, axis=-1), np.zeros(8))
      for it in (0 * masks, 127 * masks)
    )
    change = np.abs(marked.images.astype(float) - plain.images).sum(axis=-1)
    size = len(change[index]) // side
    patch = change[index].reshape(side, size, side, size).sum((1, 3)).argmax()

    roles = fine.roles(marked)
    keys = np.flatnonzero(roles == tokens.OF_CAMERA[camera])
    attention = np.zeros((1, len(roles)), np.float32)
    attention[0, keys[geometry.leading + patch]] = 1
    recorder = recording.Recorder(actor, [0], INSTANCES, [["first"], []])
    recorder.listen(0, masks, marked, attention)
    (replan,) = recorder._replans
    heatmap = replan.heatmaps[0, index]
    region = replan.regions[0, index, 0, recording.REGIONS.index("object")]
    assert localization.hit(heatmap, region) == 1 and region.sum() == 1
    edges = np.array(geometry.edges(shape, camera))
    assert overlays.spread(heatmap, edges, shape)[top, left] == 1


@pytest.mark.parametrize("family", ["pi05", *families.WRITERS])
def test_recording_leaves_actions_as_they_are(family, policy, tmp_path):
  if family != "pi05":
    policy = models.load(families.WRITERS[family](tmp_path / "step"))
  actor, heard = acting.Actor(policy, 1), []
  query = families.query(policy, "gen_no_text")
  listened = query.replace(listener=lambda *given: heard.append(given))
  plain, recorded = actor.act([query, listened])
  np.testing.assert_array_equal(recorded, plain)
  ((inputs, attention),) = heard
  np.testing.assert_allclose(attention.sum(axis=1), 1, atol=1e-5)

  recorder = recording.Recorder(actor, [0, 1], INSTANCES, [["first"], []])
  recorder.listen(
    0, np.zeros((len(query.frame.images), 32, 32), np.uint8), *heard[0]
  )
  recorder.observe(0, query)
  view = recorder.view()
  spoken = view["words"][view["word_roles"] == tokens.Role.INSTRUCTION]
  assert "".join(spoken) == "openthedrawer"
  assert view["from_words"].shape[::2] == (len(view["words"]), 4)
  if "openvla" not in family:  # Whose first action is read from a text token.
    assert not attention[:, policy.roles(inputs) == tokens.Role.BOS].any()


def test_sums_are_those_of_each_phases_own_objects():
  policy, rng = models.load(), np.random.default_rng(0)
  actor, geometry = acting.Actor(policy), policy.description.patches
  recorder = recording.Recorder(
    actor, [1, 4], INSTANCES, [["first"], ["second"]]
  )
  inputs = actor.inputs(observations.Frame("lift", images={}))
  scores = {"phase 1": [], "phase 2": [], "full": []}
  for step in range(0, 20, 2):  # More than one block of replans.
    masks = rng.integers(0, 4, (2, 8, 8), np.uint8).repeat(8, 1).repeat(8, 2)
    masks[masks == 3] = 3 * (step != 12)  # The second object is hidden once.
    attention = rng.random((6, 128 + 32 + 4), np.float32)
    recorder.listen(step, masks, inputs, attention)
    heatmap, seen = attention[[1, 4], 64:128].mean(axis=0), masks[1, ::8, ::8]
    phase, own = ("phase 1", 2) if step < 18 / 2 else ("phase 2", 3)
    scores[phase].append(equations(heatmap, seen.ravel() == own))
    scores["full"].append(equations(heatmap, seen.ravel() >= 2))
  sums = recorder.sums(18)["sums"][
    :, -1, 1, 0, recording.REGIONS.index("object")
  ]
  assert geometry.grid == 8
  for found, values in zip(sums, scores.values(), strict=True):
    np.testing.assert_allclose(found[:, 0], np.isfinite(values).sum(axis=0))
    np.testing.assert_allclose(found[:, 1], np.nansum(values, axis=0), 1e-5)


def test_a_recorded_sweep_is_the_plain_one_and_replays_for_other_layers(
  tmp_path,
):
  policy, suite = models.load(), envs.load("tabletop_long")
  given = {
    "conditions": ["baseline"],
    "trials": 2,
    "tasks": [0],
    "report": False,
  }
  plain = sweep.run(policy, suite, output_dir=tmp_path / "a", **given)
  means = []
  for layers in ([], [5]):
    attention = sweep.Attention(layers=layers, views=0)
    recorded = sweep.run(
      policy, suite, output_dir=tmp_path / "b", attention=attention, **given
    )
    assert recorded.episodes.equals(plain.episodes)
    table = sweep.read(tmp_path / "b").tables["localization"]
    means.append(table[table["task"] == "all"].groupby("layer")["mean"].sum())
  assert means[0]["5"] == means[1]["5"] == means[1]["mean"] != means[0]["mean"]

  def finding():
    run = run_lib.Run(store.read(tmp_path / "b"))
    stages = {"last": attention_tables.tables(run)}
    return attention_sections.sections(run, stages)[0].findings[0]

  assert "rests on only" not in finding()
  for file in tmp_path.glob("b/attention/*/*trial1*.npz"):
    file.unlink()
  assert "rests on only 1 of the 2 episodes" in finding()


def test_a_replay_that_ends_differently_leaves_nothing(tmp_path, caplog):
  policy, suite = models.load(), envs.load("tabletop_long")
  given = {"conditions": ["baseline"], "trials": 2, "tasks": [0]}
  sweep.run(policy, suite, output_dir=tmp_path, report=False, **given)
  journal = tmp_path / store.JOURNAL
  entries = list(map(json.loads, journal.read_text().splitlines()))
  entries[0]["steps"] -= 1  # As if another machine had run it.
  journal.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
  attention = sweep.Attention(views=0)
  sweep.run(
    policy, suite, output_dir=tmp_path, attention=attention, videos=2, **given
  )
  assert "are not kept" in caplog.text
  for pattern in ("attention/*/*", "videos/*"):
    (kept,) = tmp_path.glob(pattern)
    assert f"trial{entries[1]['trial']}" in kept.name


@pytest.mark.parametrize(
  "name",
  ["tabletop_goal", pytest.param("libero_goal", marks=libero_files.needed)],
)
def test_arm_gripper_objects_and_background_partition_the_image(name):
  suite = envs.load(name)
  with contextlib.closing(suite.open([0], physics="mujoco", slots=1)) as world:
    world.reset(0, 0, 0)
    (masks,) = world.observe([0], ["main", "wrist"], masks=True).masks
  regions = {
    "objects": list(suite.scenery(0).things),
    **env.INSTANCES_OF_REGION,
  }
  parts = {
    region: np.isin(world.instances, names)[masks]
    for region, names in regions.items()
  }
  assert (parts.pop("robot") == parts["arm"] | parts["gripper"]).all()
  assert (sum(parts.values()) == 1).all()
  assert all(part.any() for part in parts.values())


@libero_files.needed
def test_every_libero_task_has_a_target_and_libero_10_its_subgoals():
  for name in ("spatial", "object", "goal", "10"):
    suite = envs.load(f"libero_{name}")
    assert all(env.targets(suite, task) for task in range(10))
  goal = envs.load("libero_goal")
  assert env.targets(goal, 0) == ("wooden_cabinet_1",)  # It names a drawer.
  assert env.targets(goal, 5) == ("plate_1",)  # And a patch of the table.
  found = [
    " / ".join(
      map(" ".join, suite.scenery(task).phases(suite.brief(task).asked))
    )
    for task in range(10)
  ]
  assert [it.replace("_1", "") for it in found] == [
    "alphabet_soup basket / tomato_sauce basket",
    "cream_cheese basket / butter basket",
    "flat_stove / moka_pot flat_stove",
    "akita_black_bowl white_cabinet / white_cabinet",
    "porcelain_mug plate / white_yellow_mug plate_2",
    "black_book / black_book desk_caddy",
    "porcelain_mug plate / chocolate_pudding",
    "alphabet_soup basket / cream_cheese basket",
    "moka_pot flat_stove moka_pot_2 / moka_pot flat_stove moka_pot_2",
    "white_yellow_mug microwave / microwave",
  ]


@pytest.mark.parametrize(
  ("choice", "message"),
  [
    ({"layers": [6]}, "from 0 to 5"),
    ({"heads": [2]}, "from 0 to 1"),
    ({"denoising_steps": [10]}, "from 0 to 9"),
    ({"camera": "top"}, "--camera 'top'"),
    ({"patch_rule": "any"}, "--patch_rule 'any'"),
  ],
)
def test_bad_choices(choice, message):
  with pytest.raises(errors.UserError, match=message):
    sweep.Attention(**choice).resolve(models.load().description)
