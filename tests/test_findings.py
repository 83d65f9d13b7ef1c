"""The findings name every planted effect, and invent none."""

import re

import numpy as np
import pytest

from tests import planted
from vlatrace_jax.interventions import phrases
from vlatrace_jax.probes import edits
from vlatrace_jax.report import pathways


def findings_of(tmp_path, successes, **options):
  ending = planted.by_counts(successes)
  record = planted.record(tmp_path, list(successes), ending, **options)
  return planted.content(record)[1].findings


def test_the_main_result_is_said_with_its_layers_and_how_it_fails(tmp_path):
  layers = {f"gen_no_image@{layer}w1": 39 for layer in range(8)}
  layers |= {f"gen_no_image@{layer}w1": layer for layer in (2, 3, 4, 5)}
  layers["gen_no_image@7w1"] = 26
  found = findings_of(
    tmp_path, {"baseline": 39, "gen_no_image": 0, "gen_no_text": 39, **layers}
  )
  assert found == [
    "On kitchen, it succeeds in 39 of 40 episodes: 97.5% [87.1, 99.6]. In its "
    "one failure, it touched nothing.",
    "Without direct access to the images (gen_no_image), success falls from 39 "
    "to 0 of 40. Layers 2 to 5 matter most. In all 40 failures, it touched "
    "nothing.",
    "No effect larger than 9 points: without direct access to the text "
    "(gen_no_text).",
    "Without direct access to the images (gen_no_image): layers 2 to 5 matter "
    "most. There, one layer costs 85 to 92 points. At layer 7, one layer costs "
    "32 points.",
  ]


def test_ties_and_gains_are_all_named(tmp_path):
  successes = {"baseline": 20, "prefill": 0, "gen_no_text": 0, "guidance=2": 40}
  successes |= {
    "target_black": 1,
    "target_background": 3,
    "gen_no_image@1w1": 40,
  }
  text = " ".join(findings_of(tmp_path, successes))
  assert "(prefill), success falls from 20 to 0 of 40" in text
  assert "(gen_no_text), success falls from 20 to 0 of 40" in text
  assert "(guidance=2), success rises from 20 to 40 of 40" in text
  assert (
    "(target_black, target_background), success falls from 20 to 1 and 3"
    in text
  )
  assert "at layer 1, one layer raises success by 50 points" in text


def test_three_changed_episodes_are_no_effect_and_ask_for_no_trials(tmp_path):
  _, finding = findings_of(tmp_path, {"baseline": 40, "prefill": 37})
  assert "cannot decide between no effect and one of up to 20 points" in finding
  assert "trials" not in finding


def test_a_baseline_that_never_succeeds_shows_nothing_to_be_harmless(tmp_path):
  successes = {"baseline": 0, "prefill": 0, "gen_no_image@1w1": 0}
  _, *found = findings_of(tmp_path, successes)
  assert len(found) == 2
  for finding in found:
    assert "the baseline succeeds too rarely to show a drop" in finding


def test_tasks_that_disagree_are_not_pooled(tmp_path):
  def ending(label, suite, task, trial):
    fails = task == 3 if label == "baseline" else task in (1, 2, 3)
    return "wrong_object" if fails else "success"

  record = planted.record(tmp_path, ["baseline", "gen_no_text"], ending)
  baseline, knockout = planted.content(record)[1].findings
  assert (
    'Tasks disagree, from 0 of 10 on task 3 ("fetch cup 3") to 10 of 10 on '
    "task 0"
  ) in baseline
  assert "it keeps from 0 of 10 on task 1" in knockout


def test_edits_that_disagree_are_not_pooled(tmp_path):
  run, _ = planted.content(
    planted.record(tmp_path, ["baseline"], lambda *_: "success")
  )
  rows = [
    {"condition": f"edit={name}", "edit": name, "task": 0, "episodes": 8}
    | {"new": new, "old": 1 - new, "same_goal": False}
    for name, new in [("a", 1.0), ("b", 1.0), ("c", 0.0)]
  ]
  disagree, follows, ignores = edits._findings(run, rows)
  assert disagree.endswith("of 3 that ask for another goal, it follows 2.")
  assert "edit=a" in follows and "edit=b" in follows
  assert "old goal" in ignores and "(edit=c on task 0, 8 of 8)" in ignores


LABELS = [
  "baseline",
  "prefill",
  "action:wrist",
  "gen_no_text@2-4",
  "gen_no_image@after_grasp",
  "target_black",
  "control+target_black",
  "vision_only",
  "guidance=2",
  "made_in_python",
  *(f"gen_no_image@{layer}w{width}" for layer in range(4) for width in (1, 3)),
  *(f"gen_no_text@{layer}w1h0" for layer in range(3)),
]


@pytest.mark.parametrize("seed", range(6))
def test_no_decided_effect_is_left_out_and_none_is_invented(tmp_path, seed):
  rng, suites = np.random.default_rng(seed), ("kitchen", "garage")

  rates = {
    (label, suite): 0.6 if label == "baseline" else rng.choice([0, 0.5, 0.6, 1])
    for label in LABELS
    for suite in suites
  }

  def ending(label, suite, task, trial):
    return "success" if rng.random() < rates[label, suite] else "dropped"

  run, content = planted.content(
    planted.record(tmp_path, LABELS, ending, suites=suites)
  )
  decided = {cell for cell, row in run.drops.items() if row.decided}
  assert {run.drops[cell].drop > 0 for cell in decided} == {True, False}
  claimed = set()
  for finding in content.findings:
    cells = getattr(finding, "cells", ())
    if match := re.search(r"success (falls|rises) from", finding):
      for label, suite in cells:
        assert label in finding and suite in finding
        assert (run.drops[label, suite].drop > 0) == (match[1] == "falls")
      claimed |= cells
    elif re.search(r"There, |raises success", finding):
      series = re.search(r"gen_no_\w+", finding)[0]
      suite = re.match(r"On (\w+)", finding)[1]
      claimed |= {
        (f"{series}@{layer}w{width}{'h0' * ('allh0' in finding)}", suite)
        for layer, width in windows_named(finding)
      }
    elif match := re.search(r"(?:larger than|up to) (\d+) points", finding):
      for cell in cells:
        assert 100 * run.drops[cell].drop_high <= int(match[1])
  assert claimed == decided


def windows_named(finding):
  """Reads a layer finding back, as a reader would."""
  patterns = [
    r"ayers? (?P<span>[\d, to]+) matters?(?: most)?\. There, "
    r"(?P<width>.*?) costs",
    r"[Aa]t layers? (?P<span>[\d, to]+), (?P<width>[\w ]+) (?:raises|costs)",
  ]
  for pattern in patterns:
    for match in re.finditer(pattern, finding):
      width = 1 if match["width"] == "one layer" else 3
      for part in match["span"].split(", "):
        ends = [int(end) for end in part.split(" to ")]
        for layer in range(ends[0], ends[-1] + 1):
          yield layer, width


def test_the_diagram_shows_each_measured_pathway(tmp_path):
  successes = {
    "baseline": 40,
    "gen_no_image": 0,
    "text:image": 39,
    "image:text": 20,
  }
  record = planted.record(
    tmp_path, list(successes), planted.by_counts(successes)
  )
  run, _ = planted.content(record)
  (axes,) = pathways.diagram(run).draw().axes
  arrows = [
    text.arrow_patch for text in axes.texts if hasattr(text, "arrow_patch")
  ]
  assert [(one.get_linewidth(), one.get_linestyle()) for one in arrows] == [
    (7, "solid"),  # Images to actions.
    (1, ":"),  # Words to actions, which was not measured.
    (1, "--"),  # Images to words.
    (4, "solid"),  # Words to images.
  ]


@pytest.mark.parametrize(
  ("label", "phrase"),
  [
    ("image:text", "when image tokens cannot read the text"),
    (
      "action:wrist@4w3h1+gripper_black@steps5-",
      "without direct access to the wrist camera in head 1 in the 3 layers "
      "around layer 4 and with the gripper hidden from step 5",
    ),
    ("gen_no_text@0", "without direct access to the text at layer 0"),
    ("gen_no_text+made_in_python", None),
  ],
)
def test_labels_in_words(label, phrase):
  assert phrases.of(label) == phrase
