"""Released checkpoints as users name them, served by stand-ins of our own."""

import json
import pathlib
import pkgutil
import re
import sys
import types

from absl import flags
import numpy as np
from PIL import Image
import pytest
from scipy.spatial import transform

from tests import cases
from tests import libero_files
from tests import releases
from tests import toy
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sweep
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.envs.libero import suite as libero_suite
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.experiments import flagfile
from vlatrace_jax.models import family
from vlatrace_jax.models import opening
from vlatrace_jax.models import registry
from vlatrace_jax.models import released
from vlatrace_jax.models.xvla import policy as xvla_policy
from vlatrace_jax.probes.representations import probe as cka_probe
from vlatrace_jax.probes.representations import samples
from vlatrace_jax.report import page
from vlatrace_jax.serving import server as serving
from vlatrace_jax.storage import store

LEROBOTS_PI05 = "lerobot/pi05_libero_finetuned"
AUTHORS_XVLA = "2toINF/X-VLA-Libero"
RELEASES = [
  release for family in registry.FAMILIES for release in family.releases
]
STATE = np.array([0.1, 0.2, 0.9, 3.0, 0.2, -0.1, 0.03, -0.03])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
  return releases.all_files(tmp_path_factory.mktemp("releases"))


@pytest.fixture(scope="module", autouse=True)
def server(files, tmp_path_factory):
  with releases.published(files, tmp_path_factory.mktemp("cache")) as server:
    yield server


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, server):
  monkeypatch.chdir(tmp_path)
  server.status, server.asked = None, []


def for_suite(checkpoint, suite="libero_10", **options):
  return policy_lib.for_suite(models.load(checkpoint, **options), suite)


def prepare(policy):
  cameras = len(policy.description.cameras)
  images = np.zeros((cameras, 16, 16, 3), np.uint8)
  return policy.prepare("open the drawer", images, STATE)


@pytest.mark.parametrize(
  "release", RELEASES, ids=lambda release: release.name or release.address
)
def test_a_release_opens_with_no_other_option(release):
  name = release.name or release.address
  if release.is_base:  # It encodes, as for CKA. Acting is tested below.
    policy = opening.open_policy(name, {}, encode_only=True)
  else:
    policy = for_suite(name)
  assert len(policy.digest) == 64
  assert policy.prepare_probe("a bowl", np.zeros((8, 8, 3), np.uint8))
  if policy.description.acts and not release.is_base:
    assert prepare(policy).token_ids.any()
  rate = policy.description.published_rates.get("libero_10")
  assert rate == release.rates.get("libero_10")


def test_the_published_rates_are_those_of_the_checkpoint_itself():
  def rates(name):
    return dict(for_suite(name).description.published_rates)

  assert rates("openvla-libero") == {"libero_10": 0.58}
  assert rates("pi05-libero")["libero_10"] == 0.924
  assert rates(LEROBOTS_PI05)["libero_10"] == 0.96
  assert set(rates("xvla-libero").values()) == {0.93}
  described = for_suite("xvla-libero").description
  assert described.settings["view_count"] == 4
  assert "800 steps" in described.origins[policy_lib.RATES_SOURCE]


@pytest.mark.parametrize(
  ("address", "known"),
  [
    ("LeRobot/pi05_libero_finetuned@main", True),
    ("/hub/models--lerobot--pi05_libero_finetuned/snapshots/abc", True),
    ("/data/lerobot/pi05_libero_finetuned/", True),
    ("/cache/openpi-assets/checkpoints/pi05_libero/params", True),
    ("/data/pi05_libero_finetuned", False),
    ("my-lerobot/pi05_libero_finetuned", False),
    ("me/openvla-7b-finetuned-libero-10", False),
  ],
)
def test_a_release_is_known_only_by_its_whole_address(address, known):
  assert (released.find(address) is not None) == known


def test_names_are_filled_in_and_misspellings_corrected():
  address = "openvla/openvla-7b-finetuned-libero-10"
  pattern = released.address("openvla-libero")
  assert released.spellings(pattern, "libero_cf_long") == [address]
  loose = "openvla/openvla-7b-finetuned-{suite}"
  assert released.spellings(loose, "libero_10")[0] == address
  with pytest.raises(errors.UserError, match="Did you mean 'pi05-base'"):
    models.load("pi05_base")


def test_a_cached_release_opens_while_its_servers_fail(server):
  names = ("pi05-libero", "paligemma", "prismatic", "xvla-libero")
  digests = [models.load(name).digest for name in names]
  server.status, server.asked = 503, []
  assert [models.load(name).digest for name in names] == digests
  assert not [path for path in server.asked if path.startswith("storage/")]


def test_lerobots_pi05_runs_as_lerobot_evaluated_it(files, tmp_path, caplog):
  described = models.load(LEROBOTS_PI05).description
  assert (described.replan_steps, described.settings["pad_state"]) == (10, True)
  chosen = models.load(LEROBOTS_PI05, replan_steps=50).description
  assert chosen.replan_steps == 50
  assert "actions of each chunk" not in caplog.text
  own = releases.write(releases.under(files, LEROBOTS_PI05), tmp_path / "own")
  assert models.load(own, pad_state=True).description.replan_steps == 50
  assert "executes 50 actions of each chunk" in caplog.text


@pytest.mark.parametrize(
  ("file", "entry"),
  [
    ("train_config.json", "cudnn_deterministic"),  # lerobot 0.5.0.
    ("config.json", "use_relative_actions"),  # 0.5.1 and later.
  ],
)
def test_a_recent_lerobot_is_told_by_its_files(files, tmp_path, file, entry):
  own = releases.write(releases.under(files, LEROBOTS_PI05), tmp_path / "own")
  with pytest.raises(errors.UserError, match=r"pad_state=true .* 0\.4\.4"):
    models.load(own)
  settings = json.loads((own / file).read_text())
  (own / file).write_text(json.dumps(settings | {entry: False}))
  assert models.load(own).description.settings["pad_state"] is False
  assert models.load(own, pad_state=True).description.settings["pad_state"]


def test_xvla_is_scaled_as_its_processors_say(files, tmp_path):
  own = releases.under(files, "lerobot/xvla-libero")
  plain = models.load(releases.write(own, tmp_path / "plain"))
  mean, deviation = np.linspace(-0.2, 0.2, 20), np.linspace(0.5, 2, 20)
  statistics = {"action.mean": mean, "action.std": deviation}
  statistics |= {
    "observation.state.min": np.full(20, -2),
    "observation.state.max": np.full(20, 6),
  }
  modes = {"STATE": "MIN_MAX", "ACTION": "MEAN_STD"}

  def load(name, statistics):
    changed = own | releases.processors(modes, statistics)
    return models.load(releases.write(changed, tmp_path / name), domain_id=3)

  scaled = load("scaled", statistics)
  chunk = np.random.default_rng(0).normal(size=(4, 20))
  np.testing.assert_allclose(
    scaled.to_env(chunk, STATE),
    plain.to_env(chunk * deviation + mean, STATE),
    atol=1e-5,
  )
  expected = (prepare(plain).state - 2) / 4
  expected[[9, 19]] = 0
  np.testing.assert_allclose(prepare(scaled).state, expected, atol=1e-6)
  served = scaled.for_suite("calvin").to_env(chunk, STATE)
  np.testing.assert_allclose(served, chunk * deviation + mean, atol=1e-5)
  added = scaled.description.settings.keys() - plain.description.settings.keys()
  assert added == {"norm_stats"}
  with pytest.raises(errors.UserError, match="statistics of 20 values"):
    load("narrow", {"action.mean": mean[:7], "action.std": deviation[:7]})


class PoseSuite(toy.Suite):
  """Takes absolute poses, and keeps those that it was sent."""

  max_steps = 8

  def with_absolute_actions(self):
    return self

  def open(self, tasks, *, physics, slots=None):
    world, self.executed = toy.World(self, 1), []
    step = world.step

    def keep_and_stand_still(actions, counts):
      self.executed += list(actions[0, : counts[0]])
      return step(np.zeros_like(actions), counts)

    world.step = keep_and_stand_still
    return world


def run(policy, suite, folder, trials=1):
  return sweep.run(
    policy,
    suite,
    conditions=["baseline"],
    tasks=[0],
    trials=trials,
    output_dir=folder,
    report=False,
  )


def test_xvla_of_its_authors_is_fed_the_pose_that_it_commanded(monkeypatch):
  fed, network_state = [], xvla_policy.Policy._network_state

  def keep(policy, state):
    fed.append(state)
    return network_state(policy, state)

  monkeypatch.setattr(xvla_policy.Policy, "_network_state", keep)
  suite = PoseSuite()
  run(models.load(AUTHORS_XVLA), suite, "run")
  command = suite.executed[3]  # The last of the first chunk.
  matrix = transform.Rotation.from_rotvec(command[3:6]).as_matrix()
  np.testing.assert_allclose(
    fed[-1][:9], [*command[:3], *matrix[:, 0], *matrix[:, 1]], atol=1e-6
  )
  assert np.abs(fed[0] - fed[-1]).max() > 0.01
  for policy in (
    models.load("xvla-libero"),
    models.load(AUTHORS_XVLA, proprio="measured"),
  ):
    assert policy_lib.fed_state(policy, STATE, command) is STATE


def test_a_folder_from_before_a_default_changed_resumes_as_it_began():
  suite = toy.Suite()
  run(models.load(LEROBOTS_PI05, replan_steps=50), suite, "old")
  results = run(models.load(LEROBOTS_PI05), suite, "old", trials=2)
  assert suite.resets == [(0, 0), (0, 1)]
  assert store.read_settings(pathlib.Path("old"))["replan_steps"] == 50
  assert "replan_steps stays 50" in str(results.notes)
  with pytest.raises(errors.UserError, match="is 10 now and was 50"):
    run(models.load(LEROBOTS_PI05, replan_steps=10), suite, "old")

  # The last release stored no `proprio`, and always fed the measured pose.
  stored = models.load(AUTHORS_XVLA, proprio="measured").description.settings
  assert "proprio" not in stored
  current = models.load(AUTHORS_XVLA)
  resumed = policy_lib.resuming(current, stored)
  assert resumed.description.settings == stored
  assert policy_lib.fed_state(resumed, STATE, np.ones(7)) is STATE
  assert policy_lib.resuming(current, current.description.settings) is current
  # Served benchmarks have always fed it the commanded pose.
  served = current.for_suite("calvin")
  assert policy_lib.resuming(served, served.description.settings) is served
  assert "proprio" not in served.description.settings


@pytest.mark.parametrize(
  ("fine_tune", "base", "options"),
  [
    ("pi05-libero", "pi05-base", {}),
    ("pi05-libero", "COPY", {"norm_stats": "physical-intelligence/libero"}),
    (LEROBOTS_PI05, "lerobot/pi05_base", {}),
    (LEROBOTS_PI05, "pi05-base", {"pad_state": True}),
    ("openvla-libero", "openvla-base", {}),
    ("openvla-oft-libero-all", "openvla-base", {"camera_count": 2}),
    ("xvla-libero", "lerobot/xvla-base", {}),
    (AUTHORS_XVLA, "2toINF/X-VLA-Pt", {}),
    ("lerobot/smolvla_libero", "smolvla-base", {}),
  ],
)
def test_a_base_model_acts_with_its_fine_tunes_recipe_and_statistics(
  files, tmp_path, fine_tune, base, options
):
  if base == "COPY":
    copied = releases.under(files, f"{releases.OPENPI}/pi05_base")
    base = releases.write(copied, tmp_path / "copy")
  later, suites = (
    models.load(fine_tune, **options),
    ["libero_goal", "libero_10"],
  )
  earlier = opening.open_earlier(base, options, later, suites)
  for suite in suites:
    first, second = (
      policy_lib.for_suite(policy, suite) for policy in (earlier, later)
    )
    chunk = np.random.default_rng(0).uniform(-1, 1, (2, 20))
    chunk = chunk if "xvla" in first.description.family else chunk[:, :7]
    np.testing.assert_array_equal(
      first.to_env(chunk, STATE), second.to_env(chunk, STATE)
    )
    described = first.description
    assert described.settings.items() <= second.description.settings.items()
    assert "recipe" in described.origins and not described.published_rates
    assert prepare(first).token_ids.any()


def test_an_earlier_step_keeps_its_own_statistics():
  later = models.load(LEROBOTS_PI05)
  earlier = opening.open_earlier("pi05-libero", {}, later, ["libero_10"])
  own = models.load("pi05-libero").description
  assert earlier.description == own
  with pytest.raises(errors.UserError, match="another family"):
    opening.open_earlier("openvla-base", {}, later, ["libero_10"])


class Reached(BaseException):
  """Ends a command at the point that a test waits for."""


def reached(*_, **__):
  raise Reached


def as_shipped(name):
  """Returns a flagfile's command, with only what its comment says to add."""
  text = (flagfile.SHIPPED / f"{name}.flags").read_text()
  arguments = [re.match(r"# vlatrace (\w+):", text)[1], f"--flagfile={name}"]
  if "--checkpoint=" not in " ".join(flagfile.expand(arguments[1:])):
    checkpoint = "2toINF/X-VLA-WidowX" if name == "table11" else "pi05-libero"
    arguments.append(f"--checkpoint={checkpoint}")
  if "--earlier_checkpoint" in text:
    arguments.append("--earlier_checkpoint=pi05-base")
  return arguments


OF_CKA = ("figure2", "figure3", "figure2_openvla", "figure3_openvla")
# No release can run on RoboTwin, and LIBERO-CF's assets are not at hand.
# `test_adapters` and `test_manual` run these with other flags.
NEED_MORE = ("figure14", "figure15", "libero_cf")
OF_EPISODES = sorted(
  {file.stem for file in flagfile.SHIPPED.glob("*.flags")}
  - {*OF_CKA, *NEED_MORE}
)


@libero_files.needed
@pytest.mark.slow
@pytest.mark.parametrize(
  "name", cases.lengthy_but(["figure4", "figure11", "figure17"], OF_EPISODES)
)
def test_a_flagfile_as_shipped_reaches_its_first_episode(name, monkeypatch):
  monkeypatch.setattr(libero_suite.Suite, "open", reached)
  monkeypatch.setattr(serving, "_server", reached)
  monkeypatch.setattr(page, "publish", lambda *_, **__: [])
  with pytest.raises(Reached):
    cli.main(as_shipped(name))


@libero_files.needed
@pytest.mark.slow
@pytest.mark.parametrize("name", list(map(cases.lengthy, OF_CKA)))
def test_a_cka_flagfile_runs_as_shipped(name, tmp_path, monkeypatch):
  monkeypatch.setattr(samples, "USUAL_COUNT", 4)
  monkeypatch.setitem(catalog.MAX_STEPS, "libero_10", 6)
  monkeypatch.setattr(page, "publish", lambda *_, **__: [])
  coco = {"images": [], "annotations": []}
  (tmp_path / "coco/val2017").mkdir(parents=True)
  for number in range(4):
    pixels = np.random.RandomState(number).randint(0, 255, (9, 9, 3), np.uint8)
    Image.fromarray(pixels).save(f"coco/val2017/{number}.jpg")
    coco["images"].append({"id": number, "file_name": f"{number}.jpg"})
    coco["annotations"].append(
      {"id": number, "image_id": number, "caption": "bowl " * (number + 1)}
    )
  captions = {"annotations/captions_val2017.json": json.dumps(coco).encode()}
  releases.write(captions, tmp_path / "coco")

  assert cli.main(as_shipped(name)) == 0
  (manifest,) = tmp_path.glob("runs/*/manifest.json")
  stored = json.loads(manifest.read_text())
  assert list(stored["made"]) == ["C0", "C1", "C2"]
  assert re.search(r"from rollouts of \S+libero", " ".join(stored["notes"]))


@libero_files.needed
def test_trace_checks_the_earlier_checkpoint_before_cka(monkeypatch, capsys):
  monkeypatch.setattr(cka_probe, "compare", reached)
  line = (
    "trace --checkpoint=pi05-libero --suite=libero_10 --tasks=0 "
    "--probes=cka,localize --earlier_checkpoint="
  )
  assert cli.main(f"{line}openvla-base".split()) == 2
  assert "another family" in capsys.readouterr().err
  with pytest.raises(Reached):
    cli.main(f"{line}pi05-base".split())


@libero_files.needed
@pytest.mark.slow
@pytest.mark.lengthy
def test_figure_17_shows_a_base_model_beside_its_fine_tune(tmp_path):
  line = (
    "localize --flagfile=figure17 --checkpoint=openvla-oft-libero "
    "--earlier_checkpoint=openvla-base --tasks=0 --max_steps=2"
  )
  assert cli.main(line.split()) == 0
  folder = tmp_path / "runs/figure17"
  assert sweep.read(folder / "earlier").episodes["outcome"][0] == "failure"
  assert "(earlier)" in (folder / page.NAME).read_text()
  (command,) = store.read(folder / "earlier").manifest.runs
  assert "oft-finetuned-libero-10" in command["origins"]["recipe for libero_10"]


def test_every_format_names_a_loader_and_options_agree():
  for known in registry.FAMILIES:
    for file_format in known.formats:
      name = f"{known.package}.{file_format.loader}"
      assert callable(pkgutil.resolve_name(name))
  names = [option.name for option in registry.all_options()]
  assert len(names) == len(set(names))


def test_a_new_family_is_its_own_package_and_one_line(tmp_path, monkeypatch):
  loading = types.ModuleType("gadgets.loading")
  loading.open_policy = lambda place, options: options.get("gears")
  monkeypatch.setitem(sys.modules, "gadgets.loading", loading)
  gears = family.Option("gears", int, "How many gears.")
  gadgets = family.Family(
    package="gadgets",
    title="Gadget",
    formats=(family.Format("loading:open_policy", (gears,), "gadget"),),
    releases=(family.Release(str(tmp_path)[1:], defaults={"gears": 5}),),
  )
  (tmp_path / "config.json").write_text('{"type": "gadget"}')
  with pytest.raises(errors.UserError, match="kind gadget, which cannot"):
    models.load(tmp_path)
  monkeypatch.setattr(registry, "FAMILIES", [*registry.FAMILIES, gadgets])

  assert (models.load(tmp_path), models.load(tmp_path, gears=2)) == (5, 2)
  values = flags.FlagValues()
  common_flags.define_policy(values)
  values(["vlatrace", f"--checkpoint={tmp_path}", "--gears=3"])
  assert common_flags.load_policy(values) == 3
  with pytest.raises(errors.UserError, match="gears does not apply"):
    models.load("pi05-libero", gears=3)
