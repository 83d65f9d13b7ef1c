"""Every column and row of a user's list is used, or named in a message."""

import json

import pytest

from vlatrace_jax import errors
from vlatrace_jax.runs import goal_labels
from vlatrace_jax.system import lists

COLUMNS = {"id": (), "goal": ()}
GOALS = {"on ball mat": {}, "on ball plate": {}}
SUITES = {
  "own_My tasks": {"task_names": ["a", "b"], "tasks": {"0": {"goals": GOALS}}}
}


def read(file, text):
  file.write_text(text)
  return lists.read(file, COLUMNS, [["id"]])


def test_what_is_not_used_is_named(tmp_path, caplog):
  text = "b,first\nid,notes,,gaol (new),empty\na,see me,stray,x,\n"
  (row,) = read(tmp_path / "list.csv", text)
  assert row.cells == {"id": "a"}
  assert [text.replace(str(tmp_path), "") for text in caplog.messages] == [
    "Line 1 of /list.csv is not used: it is above the header.",
    "The column 'notes' of /list.csv is not used.",
    "The column without a heading of /list.csv is not used.",
    "The column 'gaol (new)' of /list.csv is not used. Did you mean 'goal'?",
  ]


def test_json_lines_keep_their_numbers(tmp_path):
  text = '\n{"id": 1,\n "goal": null}\n\n{"id": 2} {"id": 3}\n{"id": 4}'
  rows = read(tmp_path / "list.jsonl", text)
  assert [row.place.split()[1] for row in rows] == ["2", "5", "5", "6"]
  assert rows[0].text("goal") == ""


def test_json_lines_are_scanned_once(tmp_path, monkeypatch):
  scanned = []

  class Text(str):
    def count(self, sub, start, end):
      scanned.append(end - start)
      return super().count(sub, start, end)

  text = Text("".join(json.dumps({"id": row}) + "\n" for row in range(500)))
  monkeypatch.setattr(lists, "text_of", lambda file: text)
  assert len(lists.read(tmp_path / "list.jsonl", COLUMNS, [])) == 500
  assert 0 < sum(scanned) <= len(text)


@pytest.mark.parametrize(
  ("value", "message"),
  [
    ("[" * 200_000 + "]" * 200_000, "too deeply"),
    ("[" * 700 + "]" * 700, "must be a text"),
    ("9" * 5000, "cannot be read"),
    ('"a", "id": "b"', "gives 'id' twice"),
    ("NaN", "id is NaN"),
    (r'"\ud800"', "control character"),
  ],
  ids=[
    "too deep",
    "deep",
    "long number",
    "repeated key",
    "NaN",
    "half a letter",
  ],
)
def test_odd_json_is_refused(tmp_path, value, message):
  with pytest.raises(errors.UserError, match=message):
    read(tmp_path / "list.jsonl", f'{{"goal": 0, "id": {value}}}')[0].text("id")


def labelled(file, *places):
  rows = [f"{place},on ball mat,on ball plate" for place in places]
  file.write_text("\n".join(["suite,task,faithful,biased", *rows]))
  return goal_labels.read(file, SUITES)


def test_labels_of_other_suites_and_tasks_are_named(tmp_path, caplog):
  places = ["own_My tasks,0", "own_My tasks,1", "other,0", "other,1"]
  assert labelled(tmp_path / "labels.csv", *places) == {
    "own_My tasks": {
      "0": {"on ball mat": "faithful", "on ball plate": "biased"}
    }
  }
  suite, task = caplog.messages
  assert "line 4" in suite and "1 more" in suite and "'other'" in suite
  assert "line 3" in task


def test_labels_of_a_misspelled_suite_are_refused(tmp_path):
  with pytest.raises(errors.UserError, match=r"line 3 .* Write own_My tasks"):
    labelled(tmp_path / "labels.csv", "own_My tasks,0", "own-my-tasks,1")


def test_accents_are_composed_but_an_id_stays_as_typed():
  row = lists.Row("", {"id": "cafe\u0301", "instruction": "cafe\u0301"})
  assert (row.text("id"), row.text("instruction")) == ("cafe\u0301", "caf\xe9")
