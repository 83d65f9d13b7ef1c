"""Users' names stay as they were typed, and distinct ones stay distinct."""

import csv
import json
import random
import unicodedata

import pytest

from tests import instant
from tests import libero_files
from tests import test_task_files
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import edit_ids
from vlatrace_jax.probes import edits
from vlatrace_jax.probes.representations import folder as study_folder
from vlatrace_jax.report import page
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runs import suite_names
from vlatrace_jax.storage import store
from vlatrace_jax.storage import videos
from vlatrace_jax.system import names

PIECES = [
  *"aA1 ._-+@=,:%~/\\*?[→←左右é",
  *["e\u0301", "%2B", "2B", "..", "很" * 60],
]


def drawn_names(seed, count):
  rng = random.Random(seed)
  texts = (
    "".join(rng.choices(PIECES, k=rng.randint(1, 4))) for _ in range(count)
  )
  return sorted({" ".join(text.split()) for text in texts} - {""})


@pytest.mark.parametrize("seed", range(3))
def test_distinct_names_get_distinct_files(tmp_path, seed):
  texts = drawn_names(seed, 2000)
  for text in texts:
    (tmp_path / f".{names.file_name(text)}.overlay.mp4.partial").touch()
  assert len(list(tmp_path.iterdir())) == len(texts)
  stems = [videos.stem(text, "toy", 0, 0) for text in texts]
  as_on_macos = {unicodedata.normalize("NFD", one).casefold() for one in stems}
  assert len(as_on_macos) == len(texts)
  assert not set("".join(stems)) & set('<>:"/\\|?*')
  # Nor does a text collide with the name that another was given.
  given = set(map(names.file_name, texts)) - set(texts)
  assert not given & set(map(names.file_name, given))


def write_moves(file, ids):
  with file.open("w", encoding="utf-8", newline="") as stream:
    rows = csv.writer(stream)
    rows.writerow(["id", "suite", "task", "type", "object", "dy"])
    for number, name in enumerate(ids, start=1):
      rows.writerow([name, "tabletop_goal", 0, "move", "ball", number / 1000])
  return file


def test_distinct_ids_stay_distinct_edits(policy, tmp_path):
  ids = drawn_names(3, 60)
  resources = base.Resources(
    tasks=[(envs.load("tabletop_goal"), [0])],
    edits=write_moves(tmp_path / "moves.csv", ids),
  )
  labels = [edit_ids.label(name, ids, stored=()) for name in ids]
  found = building.expand(labels, policy.description.stack, resources=resources)
  assert [condition.label for condition in found] == labels
  for number, condition in enumerate(found, start=1):
    ((edited, *_),) = condition.interventions[0].tasks.values()
    assert [change.offset for change in edited.changes] == [(0, number / 1000)]


def test_an_id_is_kept_as_typed_unless_its_folder_began_otherwise(
  tmp_path, monkeypatch
):
  instant.skip_rollouts(monkeypatch)
  file = write_moves(tmp_path / "moves.csv", ["far left", "ball →", "ball ←"])
  given = {"edits": file, "output_dir": tmp_path / "run", "trials": 1}

  def listed():
    study = edits.Edits().with_defaults(study_lib.Study(**given))
    return list(study.conditions[1:])

  def run(label):
    suite = envs.load("tabletop_goal")
    sweep.run(models.load(), suite, conditions=[label], report=False, **given)

  assert listed() == ["edit=far left", "edit=ball →", "edit=ball ←"]
  with pytest.raises(errors.UserError, match="could be 'ball →' or 'ball ←'"):
    run("edit=ball_")
  run("edit=far_left")
  assert listed() == ["edit=far_left", "edit=ball →", "edit=ball ←"]


def test_a_video_under_its_earlier_name_counts_if_it_is_one_labels(tmp_path):
  labels = ["edit=blue", "edit=v1", "edit=v1.5", "edit=v1-5", "edit=v1.7"]
  wanted = {store.Key(label, "toy", 0, 0): label for label in labels}
  (tmp_path / videos.FOLDER).mkdir()
  for name in ("edit-blue", "edit-v1-5", "edit=v1.7"):
    (tmp_path / f"videos/toy_task0_trial0_{name}.failure.mp4").touch()
  lacking = videos.lacking(store.Record(tmp_path, store.Manifest(), {}), wanted)
  assert list(lacking.values()) == [
    f"toy_task0_trial0_{label}" for label in labels[1:4]
  ]


def test_a_reports_files_take_any_name(tmp_path):
  titles = ["a/b", "a:b", "很" * 100]
  tables = [page.Table(title, "", [[title]]) for title in titles]
  page.publish(tmp_path, "", page.Content([page.Section("", tables)]))
  written = [file.read_text("utf-8") for file in tmp_path.glob("tables/*.csv")]
  assert sorted(map(str.strip, written)) == sorted(titles)


def test_a_set_of_samples_is_named_as_typed_or_as_its_study_began(tmp_path):
  (tmp_path / "frames_0.1").mkdir()
  sources = [tmp_path / "frames_0.1", tmp_path / "左.csv"]
  study = study_folder.Folder(tmp_path / "study")
  (study.path / "banks/frames_0").mkdir(parents=True)
  assert list(map(study.name_of_set, sources)) == ["frames_0.1", "左"]
  del study.manifest["set_names_as_typed"]
  assert list(map(study.name_of_set, sources)) == ["frames_0", "左"]


@pytest.fixture
def run_folders(policy, tmp_path, monkeypatch):
  instant.skip_rollouts(monkeypatch)

  def run(*suites, **options):
    results = sweep.run(
      policy,
      suites,
      conditions=["baseline"],
      output_dir=tmp_path / "run",
      report=False,
      **{"trials": 1} | options,
    )
    return results.summary.set_index("suite")["episodes"].to_dict()

  return run


def task_folder(folder, wording):
  folder.mkdir(parents=True)
  for name in ("a", "b"):
    text = test_task_files.TASK.replace("put the", wording)
    (folder / f"{name}.bddl").write_text(text)
  return envs.load(folder)


@libero_files.needed
def test_folders_of_tasks_are_never_pooled(tmp_path, run_folders):
  folders = ["x0.1", "x0.2", "左", "右"]
  suites = [task_folder(tmp_path / name, "put") for name in folders]
  assert run_folders(*suites, tasks=[0]) == {f"own_{one}": 1 for one in folders}
  with pytest.raises(errors.UserError, match="would not start as it did"):
    run_folders(task_folder(tmp_path / "other/左", "set"), tasks=[1])
  with pytest.raises(errors.UserError, match="differ only in case"):
    run_folders(task_folder(tmp_path / "other/X0.1", "put"))


@libero_files.needed
def test_a_folder_resumes_under_a_suites_shortened_name(tmp_path, run_folders):
  first = task_folder(tmp_path / "x0.1", "put")
  second = task_folder(tmp_path / "x0.2", "set")
  run_folders(first.with_shortened_name(), tasks=[0])
  file = tmp_path / "run" / store.MANIFEST
  manifest = json.loads(file.read_text())
  del manifest["runs"][0][suite_names.AS_TYPED]
  file.write_text(json.dumps(manifest))
  assert run_folders(second, first, tasks=[0], trials=2) == {
    "own_x0": 2,
    "own_x0.2": 2,
  }
