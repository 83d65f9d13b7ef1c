"""`vlatrace cka`: pooling, banks, and what a rerun does."""

import json
import pathlib
import shutil

import numpy as np
from PIL import Image
import pytest

from tests import cases
from tests import families
from tests import toy
from vlatrace_jax import cka
from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.experiments import cka as study
from vlatrace_jax.experiments import cli
from vlatrace_jax.models import opening
from vlatrace_jax.probes.representations import banks
from vlatrace_jax.probes.representations import pooling
from vlatrace_jax.probes.representations import samples
from vlatrace_jax.report import page
from vlatrace_jax.system import host

FIXTURE = pathlib.Path(__file__).parent / "fixtures/study_v1"
WORDS = ["bowl", "plate", "stove", "drawer", "basket", "mug", "milk", "book"]


def picture(seed):
  return np.random.RandomState(seed).randint(0, 256, (16, 16, 3), np.uint8)


@pytest.fixture
def listed(tmp_path):
  for number in range(len(WORDS)):
    Image.fromarray(picture(number)).save(tmp_path / f"{number}.png")
  rows = [f"{i}.png,the {word}" for i, word in enumerate(WORDS)]
  (tmp_path / "things.csv").write_text("\n".join(["image,text", *rows]))
  return tmp_path / "things.csv"


@pytest.fixture
def no_figures(monkeypatch):
  monkeypatch.setattr(page, "publish", lambda *_, **__: [])


@pytest.fixture
def opened(monkeypatch, no_figures):
  """The checkpoints that get opened. Only one may hold weights at a time."""
  found, real = [], opening.open_policy

  def spy(address, *arguments, **options):
    assert not any(it._weights.get.cache_info().currsize for _, it in found)
    found.append(
      (pathlib.Path(address).name, real(address, *arguments, **options))
    )
    return found[-1][1]

  monkeypatch.setattr(opening, "open_policy", spy)
  return found


@pytest.mark.parametrize(
  "family", ["pi05", *cases.lengthy_but(["openvla"], families.WRITERS)]
)
def test_views_are_means_of_real_tokens_in_any_batch(family, tmp_path):
  write = families.WRITERS.get(family, toy.write_checkpoint)
  folder = write(tmp_path / "step")
  # A pretrained stage may have no statistics for any suite.
  shutil.rmtree(folder / "assets/physical-intelligence", ignore_errors=True)
  (folder / "dataset_statistics.json").unlink(missing_ok=True)
  model = opening.open_policy(folder, {}, encode_only=True)
  given = [
    samples.Sample(str(i), "the bowl " * (i + 1), "", "", picture(i).copy)
    for i in range(3)
  ]
  alone = pooling.Pooler(model, 1)(given).views
  for view, states in pooling.Pooler(model, 2)(given[::-1]).views.items():
    np.testing.assert_allclose(states[:, ::-1], alone[view], atol=1e-5)

  inputs = model.prepare_probe(given[0].prompt, picture(0))
  if family != "xvla":  # It attends to its padding, which has a fixed length.
    inputs = inputs._replace(
      token_ids=np.pad(inputs.token_ids, (0, 16), constant_values=9),
      text_roles=np.pad(inputs.text_roles, (0, 16)),
    )
  nothing = knockout.none(model.description.stack)
  _, record = model.encode(
    model.weights, inputs, nothing, taps=policy_lib.Taps(hidden=True)
  )
  hidden = np.asarray(record["hidden"][1:])
  find_roles = getattr(model, "roles", model.encoder_roles)
  roles = find_roles(inputs)[: len(hidden[0])]
  image = roles == tokens.Role.MAIN_IMAGE
  text = np.isin(roles, [*tokens.TEXT]) & (roles != tokens.Role.BOS)
  for view, chosen in [
    ("vision", image),
    ("text", text),
    ("joint", image | text),
  ]:
    expected = hidden[:, chosen].mean(axis=1)
    np.testing.assert_allclose(alone[view][:, 0], expected, atol=1e-4)


@pytest.mark.lengthy
def test_the_default_study_writes_the_papers_figures(tmp_path, capsys):
  arguments = ["cka", "--sample_count=40", f"--output_dir={tmp_path}"]
  assert cli.main([*arguments, "--labels=<b>,=1+1,$x_$"]) == 0
  assert "distinct prompts" in capsys.readouterr().out
  for name in ("cross_modal", "drift_tabletop", "layer_map_tabletop"):
    assert (tmp_path / f"figures/{name}.pdf").stat().st_size > 1000
  assert "<b>" not in (tmp_path / "report.html").read_text()
  assert ",'=1+1," in (tmp_path / "drift.csv").read_text()


def test_a_training_run_adds_new_steps_and_keeps_deleted_ones(
  tmp_path, listed, opened
):
  def run(**options):
    opened.clear()
    results = study.run(
      [tmp_path / "run"], [listed], output_dir=tmp_path / "out", **options
    )
    table = results.tables["steps"].query("view == 'joint'")
    return results, table.set_index(["against", "step"]), [n for n, _ in opened]

  for step in (5, 20):
    toy.write_checkpoint(tmp_path / f"run/{step}", seed=step)
  _, first, read = run()
  assert read == ["5", "20"]
  x, y = (
    banks.read(file).select(sorted(banks.read(file).ids)).views["joint"]
    for file in (tmp_path / "out/banks/things").iterdir()
  )
  assert first.cka["anchor", 20] == pytest.approx(cka.layerwise(x, y).mean())
  assert run()[2] == []

  shutil.rmtree(tmp_path / "run/5")
  toy.write_checkpoint(tmp_path / "run/100", seed=5)
  results, table, read = run()
  assert read == ["100"]
  assert "step 5 is deleted, and its bank is used" in results.notes[0]
  assert table.cka["anchor", 100] == pytest.approx(1)
  assert table.cka["previous", 100] == pytest.approx(first.cka["anchor", 20])
  assert set(run(anchor="20")[1].reference["anchor"]) == {"step 20"}

  shutil.rmtree(tmp_path / "run/20")
  toy.write_checkpoint(tmp_path / "run/20", seed=5)
  _, table, read = run()
  assert read == ["20"] and table.cka["anchor", 20] == pytest.approx(1)


def test_a_changed_picture_is_pooled_again(
  tmp_path, listed, checkpoint, opened
):
  def states():
    study.run([checkpoint], [listed], output_dir=tmp_path / "out")
    bank = banks.read(*(tmp_path / "out/banks/things").iterdir())
    return bank.select(sorted(bank.ids)).views["vision"]

  before = states()
  Image.fromarray(picture(99)).save(tmp_path / "2.png")
  assert np.flatnonzero((before != states()).any(axis=(0, 2))).tolist() == [2]


def write_authors_bank(file, ids, views):
  arrays = {
    f"{view}_pooled/layer_{layer}": states
    for view, stack in views.items()
    for layer, states in enumerate(stack)
  }
  metadata = {"sample_ids": ids, "checkpoint_name": "C", "token_groups": {}}
  if file.suffix == ".npz":
    np.savez(file, __metadata__=json.dumps(metadata), **arrays)
  elif file.stem == "legacy":
    older = {
      f"{view}_pooled": dict(enumerate(stack.tolist()))
      for view, stack in views.items()
    }
    file.write_text(json.dumps({**metadata, "representations": older}))
  else:
    arrays = {name: it.tolist() for name, it in arrays.items()}
    file.write_text(json.dumps({"metadata": metadata, "arrays": arrays}))
  return file


@pytest.mark.parametrize("name", ["b.npz", "b.json", "legacy.json"])
def test_the_authors_banks_are_matched_by_id(tmp_path, name, no_figures):
  vision, text = np.random.RandomState(0).randn(2, 3, 12, 5)
  ids = [f"s{i}" for i in range(12)]
  first = write_authors_bank(
    tmp_path / "a.npz", ids, {"vision": vision, "text": text}
  )
  second = write_authors_bank(
    tmp_path / name,
    ids[:1:-1],
    {"vision": vision[:, :1:-1], "text": np.ones((3, 10, 5))},
  )
  results = study.run([first, second], output_dir=tmp_path / "out")
  drift = results.tables["drift"].set_index("view").cka
  assert drift["vision"] == pytest.approx(1) and np.isnan(drift["text"])
  curve = results.tables["cross_modal"].query("checkpoint == 'a.npz'").cka
  expected = cka.layerwise(vision[:, 2:], text[:, 2:])
  np.testing.assert_allclose(curve, expected, atol=1e-5)
  notes = " ".join(results.notes)
  assert "only 10 of 12 samples" in notes
  assert f"the text view of {name} is constant" in notes


def test_a_study_of_format_1_opens_without_its_checkpoints(
  tmp_path, no_figures
):
  folder = shutil.copytree(FIXTURE, tmp_path / "study")
  stored = json.loads((folder / "manifest.json").read_text())
  results = study.run(
    [*stored["checkpoints"]],
    ["tabletop_goal"],
    sample_count=10,
    output_dir=folder,
  )
  assert "is deleted, and its bank is used" in results.notes[0]
  expected = np.loadtxt(
    FIXTURE / "drift.csv", delimiter=",", skiprows=1, usecols=5
  )
  np.testing.assert_allclose(results.tables["drift"].cka, expected, atol=1e-5)


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"samples": ["tabletop_gaol"]}, "Did you mean 'tabletop_goal'"),
    ({"sample_count": 3}, "sample_count=3"),
    ({"labels": ["a"]}, "1 names for 3 checkpoints"),
    ({"anchor": "c9"}, "Unknown anchor"),
    ({"template": "A photo"}, "lacks {}"),
    ({"checkpoint": ["/no/such/step"]}, "does not exist"),
    ({"checkpoint": ["openvla-libero"]}, "one checkpoint for each suite"),
  ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, options, message):
  with pytest.raises(errors.UserError, match=message):
    study.run(output_dir=tmp_path / "out", **options)
  assert not (tmp_path / "out").exists()


def test_a_study_that_cannot_fit_in_memory_is_refused(
  checkpoint, listed, tmp_path, monkeypatch
):
  # A sample takes three copies of 12 x 3 layers x 16 bytes.
  monkeypatch.setattr(host, "memory", lambda: 7 * 3 * 576)
  with pytest.raises(errors.UserError, match=r"8 samples .* well below 7\."):
    study.run(
      [checkpoint], [listed], batch_size=65_536, output_dir=tmp_path / "cka"
    )


def test_controls_add_an_untrained_network_of_the_same_shape(
  checkpoint, listed, tmp_path, opened
):
  def run():
    return study.run(
      [checkpoint], [listed], output_dir=tmp_path / "out", controls=True
    )

  drift = run().tables["drift"].set_index("view")
  assert set(drift["first"]) == {"untrained"} and len(drift) == 3
  assert (drift["cka"] < 0.999).all()  # The weights are not the checkpoint's.
  random, trained = (
    banks.read(next((tmp_path / "out/banks/things").glob(pattern)))
    for pattern in ("untrained-*", "[!u]*")
  )
  for view, states in random.views.items():
    assert states.shape == trained.views[view].shape
    by_layer = np.asarray(cka.layerwise(states, trained.views[view]))
    assert drift["cka"][view] == pytest.approx(by_layer.mean(), abs=1e-5)
  count = len(opened)
  run()
  assert len(opened) == count
