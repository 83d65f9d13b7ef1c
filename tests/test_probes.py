"""New probes, the study that they run on, and the folders that they write."""

from collections.abc import Sequence
import dataclasses
import json
import pathlib

import numpy as np
import pandas
import pytest

from tests import own
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax import tracing
from vlatrace_jax.experiments import cli
from vlatrace_jax.interventions import base as interventions_base
from vlatrace_jax.probes import base
from vlatrace_jax.probes import knockouts
from vlatrace_jax.probes import registry
from vlatrace_jax.report import page
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.storage import store

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
FLAGS = "--checkpoint=tests.own:Policy --suite=tests.own:Suite --trials=1"


@dataclasses.dataclass(frozen=True)
class Instructions(base.Probe):
  """A probe with a folder of its own, which counts each task's words."""

  ignored: Sequence[str] = ("the", "of")

  has_own_folder = True

  def run(self, opened, sweeps, report):
    path = opened.study.folder
    folder = folder_lib.open_folder(path, "words", version=1)
    text = " ".join(task.instruction for task in opened.suites[0].tasks)
    folder.manifest["words"] = len(set(text.split()) - set(self.ignored))
    folder.save()
    page.publish(path, "Words", self.folder_report(path))

  @classmethod
  def folder_report(cls, path):
    words = folder_lib.open_folder(path, "words", version=1).manifest["words"]
    finding = f"The tasks have {words} words."
    return page.Content([page.Section("Words", [], findings=[finding])])


@pytest.fixture
def listed(monkeypatch):
  """The one line that each new probe adds to the list."""
  probes = registry.PROBES
  monkeypatch.setitem(probes, "lengths", "tests.episode_lengths:EpisodeLengths")
  monkeypatch.setitem(probes, "words", "tests.test_probes:Instructions")


def run_command(line, capsys):
  assert cli.main(line.split()) == 0
  return capsys.readouterr().out


@pytest.mark.usefixtures("listed")
def test_a_new_probe_gets_a_command_and_a_place_in_reports(tmp_path, capsys):
  assert "lengths" in run_command("--help", capsys)
  assert "The layer that is knocked" in run_command("lengths --help", capsys)

  printed = run_command(
    f"lengths {FLAGS} --blind_layer=1 --output_dir={tmp_path}", capsys
  )

  assert "The mean length of an episode." in printed
  results = sweep.read(tmp_path)
  expected = results.episodes.groupby("condition")["steps"].mean()
  assert list(expected.index) == ["baseline", "gen_no_image@1w1"]
  stored = pandas.read_csv(tmp_path / "lengths.csv")
  assert stored["steps"].tolist() == expected.tolist()
  (tmp_path / "report.html").unlink()
  run_command(f"report {tmp_path}", capsys)
  assert "Episode lengths" in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("listed")
def test_new_probes_are_traced_beside_those_that_fit(tmp_path, capsys):
  line = (
    f"trace {FLAGS} --conditions=gen_no_text --windows=all --blind_layer=2 "
    f"--ignored=a,go --output_dir={tmp_path}"
  )

  assert cli.main(line.split()) == 0

  printed, logged = capsys.readouterr()
  assert "mask is left out" in logged
  assert "The tasks have 4 words." in printed
  record = store.read(tmp_path)
  labels = ["baseline", "gen_no_text", "gen_no_image@2w1"]
  assert list(record.manifest.conditions) == labels
  assert len(record.entries) == len(labels) * len(own.Suite.tasks)
  assert "Episode lengths" in (tmp_path / "report.html").read_text()
  assert "4 words" in run_command(f"report {tmp_path}/words", capsys)
  assert cli.main([*line.split(), "--probes=lengths,mask"]) == 2
  assert "--probes names mask, but" in capsys.readouterr().err


@pytest.mark.usefixtures("listed")
def test_a_new_probes_table_never_replaces_a_users_file(tmp_path, capsys):
  (tmp_path / "lengths.csv").write_text("mine")
  assert cli.main(f"knockout {FLAGS} --output_dir={tmp_path}".split()) == 2
  assert "lengths.csv" in capsys.readouterr().err
  assert [file.name for file in tmp_path.iterdir()] == ["lengths.csv"]


def test_a_saved_study_runs_the_same_episodes(tmp_path):
  study = study_lib.Study(
    output_dir=str(tmp_path),
    checkpoint="tests.own:Policy",
    suites=["tests.own:Suite"],
    conditions=["baseline", "gen_no_text"],
    tasks=np.arange(1),
    trials=2,
  )
  first = tracing.run_probe(study, knockouts.Knockouts())

  restored = study_lib.Study.from_json(study.to_json())
  assert restored == study
  elsewhere = restored.replace(output_dir=tmp_path / "again")
  second = tracing.run_probe(elsewhere, knockouts.Knockouts())

  assert len(first.episodes) == 4
  pandas.testing.assert_frame_equal(first.episodes, second.episodes)


def test_a_study_is_frozen_and_keeps_its_attention():
  windows, attention = ["all"], sweep.Attention(layers=(4, 5))
  study = study_lib.Study(output_dir="a", windows=windows, attention=attention)
  windows.append(3)
  assert study.windows == ("all",)
  assert study_lib.Study.from_json(study.to_json()) == study
  with pytest.raises(dataclasses.FrozenInstanceError):
    study.trials = 3


def test_a_message_names_an_option_as_it_was_given(capsys):
  assert cli.main(["knockout", "--shard=2/2"]) == 2
  assert "knockout: --shard=2/2 is not valid" in capsys.readouterr().err
  with pytest.raises(errors.UserError, match=r"^shard=2/2 is not valid"):
    study_lib.Study(output_dir="a", shard="2/2")


class FirstTaskOnly(interventions_base.Intervention):
  needs = frozenset({interventions_base.Need.EDITABLE_TASK})
  label = "first_only"

  def identity(self):
    return None

  def applies_to(self, suite, task):
    return task == 0


def test_a_condition_for_some_tasks_is_complete_without_the_others(tmp_path):
  results = sweep.run(
    models.load("pi05-tiny"),
    envs.load("tabletop_goal"),
    conditions=[FirstTaskOnly()],
    tasks=[0, 1],
    trials=1,
    max_steps=4,
    output_dir=tmp_path,
    report=False,
  )
  assert results.summary[["episodes", "tasks"]].to_numpy().tolist() == [[1, 1]]
  assert "still to run" not in str(results.notes)


@pytest.mark.parametrize(
  ("manifest", "message"),
  [
    ({"format_version": 1}, "is a run folder, not a words folder"),
    ({"format_version": 1, "probe": "cka"}, "is a cka folder"),
    ({"format_version": 3, "probe": "words"}, "Upgrade"),
    ({"format_version": "1", "probe": "words"}, "has no format_version"),
    ({"format_version": 2, "probe": "words"}, "it lacks words"),
    ([], "has no format_version"),
  ],
)
def test_another_kind_or_version_of_folder_is_refused(
  tmp_path, manifest, message
):
  (tmp_path / "manifest.json").write_text(json.dumps(manifest))
  with pytest.raises(errors.UserError, match=message):
    folder_lib.open_folder(tmp_path, "words", version=2, fields=["words"])


def test_a_stored_kind_is_never_imported(tmp_path, capsys):
  manifest = {"format_version": 1, "probe": "tests.test_probes:Instructions"}
  (tmp_path / "manifest.json").write_text(json.dumps(manifest))
  assert cli.main(["report", str(tmp_path)]) == 2
  assert "this release cannot read" in capsys.readouterr().err


def test_results_print_their_rates():
  lines = repr(sweep.read(FIXTURES / "run_v2")).splitlines()
  assert lines[0].endswith("run_v2: 4 episodes")
  rate = "target_black on tabletop_goal 0.0% [0.0, 79.3] 0/1"
  assert " ".join(lines[1].split()) == rate
  assert "Rates of tabletop_goal cover 1 of its 5 tasks." in lines
