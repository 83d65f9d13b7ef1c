"""Instruction edits and a second checkpoint, served over both protocols."""

import json

import numpy as np
import pytest

from tests import clients
from tests import families
from tests import own
from tests import toy
from vlatrace_jax import errors
from vlatrace_jax import sweep
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.interventions import base
from vlatrace_jax.runtime import acting
from vlatrace_jax.serving import adapters
from vlatrace_jax.serving import server

HEADER = "id,suite,task,type,instruction,object,replacement,dx\n"
CAMERAS, STATE = ("agentview", "wrist"), np.linspace(0, 1, 8)
TEXTS = [task.instruction for task in catalog.tasks("libero_spatial")]
OPTIONS = server.Options(port=0, policy_batch_size=1)


@pytest.fixture(scope="module")
def actor(policy):
  return acting.Actor(policy, 1)


@pytest.fixture
def share_the_actor(monkeypatch, actor):
  monkeypatch.setattr(acting, "Actor", lambda *_, **__: actor)


def write_list(folder, *rows):
  (folder / "edits.csv").write_text(HEADER + "\n".join(rows))
  return folder / "edits.csv"


def chunk_for(actor, text, suite, task=0, replan=0, label="baseline"):
  query = families.query_of(
    actor.policy,
    label,
    text,
    clients.pictures(),
    STATE,
    seed=(0, suite, task, 0, replan),
  )
  return actor.act([query])[0]


def ask_openpi(served, prompt):
  main, wrist = clients.pictures()
  return clients.Openpi(served).ask(
    {
      "observation/image": main,
      "observation/wrist_image": wrist,
      "observation/state": STATE,
      "prompt": prompt,
    }
  )


@pytest.mark.usefixtures("share_the_actor")
def test_an_edit_runs_its_own_tasks_and_is_scored_on_the_old_goal(
  policy, actor, tmp_path
):
  edited = TEXTS[1].replace("plate", "stove")
  with server.vla_eval(
    adapters.adapt(policy, "libero_spatial", max_steps=1),
    OPTIONS,
    conditions=["baseline", "edit=stove"],
    edits=write_list(tmp_path, "stove,libero_spatial,1,,,plate,stove,"),
    tasks=[0, 1],
    trials=1,
    output_dir=tmp_path / "run",
  ) as served:
    entries = json.loads(served.client_config.read_text())["benchmarks"]
    assert [one["params"]["starts"] for one in entries] == ["0:0 1:0", "1:0"]
    client = clients.VlaEval(served)

    def play(task, condition, said, success=True):
      seen = clients.observation(CAMERAS, task_description=said)
      start = clients.libero_task(task, condition=condition)
      return client.play(start, seen, steps=1, success=success)[0]

    assert "not among those of" in play(0, "edit=stove", TEXTS[0])["error"]
    assert "not for the task" in play(1, "edit=stove", "wave")["error"]
    sent = play(1, "edit=stove", TEXTS[1], success=False)["actions"]
    usual = play(1, "baseline", TEXTS[1])["actions"]
    play(0, "baseline", TEXTS[0])
  expected = chunk_for(actor, edited, "libero_spatial", task=1)
  np.testing.assert_array_equal(sent, expected[0])
  assert (sent != usual).any()
  (row,) = served.results.tables["edit_rates"].itertuples()
  assert (row.task, row.edit, row.unedited, row.old) == (1, edited, 1, 0)
  assert np.isnan(row.new) and row.touched_first == "not known"
  notes = " ".join(sweep.read(tmp_path / "run").notes)
  assert "old goal only" in notes and "incomplete" not in notes.lower()


@pytest.mark.usefixtures("share_the_actor")
def test_on_calvin_words_are_exchanged_in_every_subtask(
  policy, actor, tmp_path
):
  rows = ["swap,calvin,0,,,red,blue,", "swap,calvin,0,,,Blue,red,"]
  told = {
    "push the red block to the blue one": "push the blue block to the red one",
    "open the covered drawer": "open the covered drawer",
  }
  with server.vla_eval(
    adapters.adapt(policy, "calvin", max_steps=1),
    OPTIONS,
    conditions=["edit=swap"],
    edits=write_list(tmp_path, *rows),
    trials=1,
    output_dir=tmp_path / "run",
  ) as served:
    client = clients.VlaEval(served)
    client.start({"seq_idx": 0})
    for replan, (said, text) in enumerate(told.items()):
      seen = clients.observation(
        ("rgb_static", "rgb_gripper"),
        task_description=said,
        episode_restart=True,
      )
      expected = chunk_for(actor, text, "calvin", replan=replan)[0, :3] * 0.02
      np.testing.assert_array_equal(client.act(seen)["actions"][:3], expected)
    client.end(True, completed_subtasks=5)
  assert served.results.tables["edit_rates"]["old"].tolist() == [1]
  assert served.results.tables["chains"]["length"].tolist() == [5]


@pytest.mark.usefixtures("share_the_actor")
def test_openpis_prompt_says_which_task_is_edited(policy, actor):
  said = catalog.tasks("libero_10")[1].instruction
  adapter = adapters.adapt(policy, "libero_10")
  with server.openpi(adapter, "edit=milk", OPTIONS) as served:
    sent = ask_openpi(served, said)["actions"]
    assert "not for the task" in ask_openpi(served, TEXTS[0])
  expected = chunk_for(actor, said.replace("butter", "milk"), "libero_10")
  np.testing.assert_array_equal(sent, expected)


class _Rebuilding(base.Intervention):
  needs = frozenset({base.Need.EDITABLE_TASK})

  def identity(self):
    return None


@pytest.mark.parametrize(
  ("suite", "row", "message"),
  [
    ("libero_spatial", "0,move,,plate,,0.1", "move cannot be served"),
    ("libero_spatial", "0,,,teapot,cup,", "does not say 'teapot'"),
    ("libero_spatial", f"0,,{TEXTS[0]},,,", "leaves the instruction"),
    ("libero_spatial", f"0,,{'very ' * 300}long,,,", "tokens"),
    ("calvin", "0,,,rde block,blue block,", "Choose words from"),
    ("calvin", "0,,,red,Red,", "by itself"),
    ("robotwin", "click_bell,,,bell,pot,", "in full"),
  ],
  ids=lambda value: value[:20],
)
def test_edits_that_would_do_nothing_or_more_are_refused(
  policy, tmp_path, suite, row, message
):
  if suite == "robotwin":
    policy = own.Policy()
  serving = server.vla_eval(
    adapters.adapt(policy, suite),
    OPTIONS,
    conditions=["edit=e"],
    edits=write_list(tmp_path, f"e,{suite},{row}"),
    output_dir=tmp_path / "run",
  )
  with pytest.raises(errors.UserError, match=message), serving:
    pass
  assert not (tmp_path / "run").exists()


def test_other_changes_of_a_task_are_refused():
  with pytest.raises(errors.UserError, match="cannot be served"):
    server.check([_Rebuilding()])


def test_guidance_mixes_in_the_second_checkpoint(policy, actor, tmp_path):
  guide = toy.load_policy(toy.write_checkpoint(tmp_path, seed=1))
  with server.openpi(
    adapters.adapt(policy), "guidance_va=1.5", OPTIONS, guide=guide
  ) as served:
    sent = ask_openpi(served, TEXTS[0])["actions"]
  instructed = chunk_for(actor, TEXTS[0], "libero")
  own_free, free = (
    chunk_for(one, TEXTS[0], "libero", label="vision_only")
    for one in (actor, acting.Actor(guide, 1))
  )
  # Unnormalizing is affine, so it commutes with the mixing.
  np.testing.assert_allclose(sent, free + 1.5 * (instructed - free), atol=1e-5)
  assert abs(free - own_free).max() > 1e-2
