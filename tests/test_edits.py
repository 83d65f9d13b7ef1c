"""Edit lists, edited starts, and scoring against both goals."""

import contextlib
import json

import numpy as np
import pytest

from tests import instant
from tests import libero_files
from tests import scripted
from tests import toy
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs.tabletop import scene
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import edit_lists
from vlatrace_jax.interventions import editing
from vlatrace_jax.probes import reporting
from vlatrace_jax.runs import job
from vlatrace_jax.storage import store

HEADER = "id,task,type,instruction,object,replacement,goal,dx,colour"
CLEAN = (
  f"{HEADER}\nblue,0,instruction,,red cube,blue cube\nfar,1,move,,ball,,,0.05\n"
)


def resolved(tmp_path, content, suite="tabletop_goal", name="edits.csv"):
  file = tmp_path / name
  file.write_bytes(content if isinstance(content, bytes) else content.encode())
  return editing.resolve(edit_lists.read(file), [envs.load(suite)])


@pytest.mark.parametrize(
  "saved",
  [
    CLEAN.replace(",", ";").replace("0.05", "0,05"),
    CLEAN.replace(",", "\t").encode("utf-16"),
    "\ufeff" + CLEAN.replace("\n", "\r\n"),
    CLEAN.replace(HEADER, HEADER.upper()).replace("move", "Move"),
    "My edits,,\n\n" + CLEAN.replace("\n", "\n,,,\n").replace(",0,", ", 0.0 ,"),
  ],
)
def test_lists_as_people_save_them(tmp_path, saved):
  assert resolved(tmp_path, saved) == resolved(tmp_path, CLEAN)


def test_a_misspelled_column_is_pointed_out(tmp_path, caplog):
  rows = CLEAN + "a,0,,lift,,,on ball mat"
  resolved(tmp_path, rows.replace(",goal,", ",gaol,"))
  assert "'gaol'" in caplog.text and "Did you mean 'goal'" in caplog.text


def test_no_part_of_a_move_is_dropped(tmp_path):
  rows = "id,task,type,object,{},dy\naside,0,move,ball,0.03,-0.02"
  edited = resolved(tmp_path, rows.format("DX (m)"))["aside"]
  (change,) = edited["tabletop_goal", 0].brief.changes
  assert change.offset == (0.03, -0.02)
  for heading in ("dx (cm)", "dx_mm", "Δx", "dz"):
    with pytest.raises(errors.UserError, match="left out of the move"):
      resolved(tmp_path, rows.format(heading))


def test_rows_of_an_edit_for_other_suites_are_named(tmp_path, caplog, policy):
  def bind(other_suite):
    rows = [f"a,{name},0,lift" for name in ("Tabletop_Goal", other_suite)]
    file = tmp_path / "edits.csv"
    file.write_text("\n".join(["id,suite,task,instruction", *rows]))
    tasks = [(envs.load("tabletop_goal"), [0])]
    resources = base.Resources(tasks=tasks, edits=file)
    editing.TaskEdit("a").bind(policy.description.stack, resources)

  bind("libero_10")
  assert "line 3" in caplog.text and "no suite 'libero_10'" in caplog.text
  with pytest.raises(errors.UserError, match=r"line 3 .* Write tabletop_goal"):
    bind("tabletop-goal")


@libero_files.needed
@pytest.mark.parametrize(
  ("part", "new_part", "told"),
  [
    ("put the butter in the basket", "put the milk in the basket", None),
    ("The butter", "the milk", None),
    ("put the butter in the basket", "fetch the milk", "fetch the milk"),
  ],
)
def test_the_authors_base_instruction_may_be_a_part(
  tmp_path, part, new_part, told
):
  row = {
    "edit_id": "a",
    "task_id": 1,
    "base_instruction": part,
    "edited_instruction": new_part,
    "target_object": "butter",
    "replacement_object": "milk",
  }
  found = resolved(tmp_path, json.dumps(row), "libero_10", "a.jsonl")
  spec, remark, _ = found["a"]["libero_10", 1]
  whole = "put both the cream cheese box and the milk in the basket"
  assert spec.instruction == (told or whole)
  # Only a policy that is told of both things is scored on both.
  assert ("milk_1" in spec.targets) == (not told) == (not remark)
  with pytest.raises(errors.UserError, match="has no task '0' that says"):
    resolved(tmp_path, json.dumps(row | {"task_id": 0}), "libero_10", "a.jsonl")


def test_the_authors_format(tmp_path):
  said = "put the red cube on the plate"
  rows = [
    {"edit_type": "instruction_replace", "task_id": 0}
    | {"edited_instruction": "put the blue cube on the plate"}
    | {"target_object": "red_cube", "replacement_object": "blue_cube"},
    {"edit_type": "object_replace", "task_id": "", "edited_instruction": said}
    | {"target_object": "cube_1", "replacement_object": "ball"},
    {
      "edit_type": "attribute_replace",
      "task_id": "t0",
      "edited_instruction": said,
    }
    | {"target_object": "cube_1", "target_attributes": {"color": "Cyan"}},
  ]
  rows = [
    {"edit_id": f"edit {number}", "base_instruction": said, "metadata": {}}
    | row
    for number, row in enumerate(rows)
  ]
  found = resolved(tmp_path, "\n".join(map(json.dumps, rows)), name="a.jsonl")
  assert found == resolved(tmp_path, json.dumps({"edits": rows}), name="a.json")
  worded, swapped, painted = (
    it["tabletop_goal", 0].brief for it in found.values()
  )
  assert worded.asked == (("on", "cube_2", "plate"),) and not worded.changes
  assert swapped.changes == (task_lib.Change("swap", "cube_1", "ball"),)
  assert painted.changes == (
    task_lib.Change("recolour", "cube_1", colour="cyan"),
  )


@pytest.mark.parametrize(
  ("row", "message"),
  [
    (
      "a,0,remove,,teapot",
      "'teapot' is absent from the scene, which has cube_1",
    ),
    ("a,0,remove,,cube", "could be cube_1 or cube_2"),
    ("a,9,remove,,ball", "has no task '9'"),
    ("a,,remove,,ball", "the task is missing"),
    ("a,0,,lift\x1b[0m", "control character"),
    ("a,0,shift,,ball", "Unknown type 'shift'"),
    ("a,0,scene_replace,lift", "does not say what changes"),
    ("a,0,move,,ball", "needs dx or dy"),
    ("a,0,move,,ball,,,5 cm", "Write metres"),
    ("a,0,move,,ball,,,5", "Write metres"),
    ("a,0,,lift,ball,,,0.1", "dx is for the type move"),
    ("a,0,swap,,ball,ball", "with itself"),
    ("a,0,recolour,,ball,,,,pink", "Unknown colour 'pink'"),
    ("a,0,,,cube_1,cube_2", "does not say 'cube_1'"),
    ("a,0,,lift,ball,capsule", "ball is not part of the task's goal"),
    ("a,0,,lift,,,under ball mat", "cannot test under ball mat"),
    ("a,0,,put the red cube on the plate", "as they are"),
    ("blue,0,instruction,,red cube,blue cube", "repeats line 2"),
  ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, row, message):
  with pytest.raises(errors.UserError, match=f"At line 4 of .*{message}"):
    resolved(tmp_path, CLEAN + row)


def test_a_row_that_would_override_another_is_refused(tmp_path):
  with pytest.raises(errors.UserError, match="this edit another instruction"):
    resolved(tmp_path, CLEAN + "a,0,,lift it\na,0,,drop it")


@pytest.mark.parametrize("obeys", [True, False])
def test_an_episode_is_scored_against_both_goals(tmp_path, monkeypatch, obeys):
  suite = envs.load("tabletop_goal")
  scripted.on_the_tabletop(
    monkeypatch,
    lambda it: (
      ((obeys and it.edited_task(suite)) or suite.brief(it.task)).asked
    ),
  )
  (tmp_path / "edits.csv").write_text(
    CLEAN + "ghost,0,,,red cube,teapot\nonto,0,move,,cube_1,,,0.2"
  )
  given = {"edits": tmp_path / "edits.csv", "output_dir": tmp_path / "run"}
  given |= {"conditions": ["baseline", "edit=blue", "edit=ghost", "edit=onto"]}
  results = sweep.run(models.load(), suite, tasks=[0, 2], trials=6, **given)
  blue, ghost, onto = results.tables["edit_rates"].itertuples()
  assert (blue.unedited, blue.old, blue.new) == (1, not obeys, obeys)
  assert blue.touched_first == f"cube_{1 + obeys} (6)"
  assert ghost.old == 1 and np.isnan(ghost.new) and "absent" in ghost.remark
  assert onto.errors and "out of reach" in str(results.notes)
  assert "'teapot' is absent" in str(results.notes)
  assert results.summary["episodes"].tolist()[:2] == [12, 6]
  assert "not paired" not in str(results.notes)

  (tmp_path / "edits.csv").write_text(CLEAN.replace("blue cube", "green ball"))
  with pytest.raises(errors.UserError, match="edit=blue is not what it was"):
    sweep.run(models.load(), suite, **given | {"conditions": ["edit=blue"]})


def test_a_users_list_is_never_overwritten(tmp_path):
  opened = (models.load(), envs.load("tabletop_goal"))
  given = {"conditions": ["edit=blue"], "trials": 1, "output_dir": tmp_path}
  (tmp_path / "tasks.csv").write_text(CLEAN)
  with pytest.raises(errors.UserError, match="would be overwritten"):
    sweep.run(*opened, edits=tmp_path / "tasks.csv", **given)
  (tmp_path / "tasks.csv").rename(tmp_path / "edits.csv")
  written = sweep.run(*opened, edits=tmp_path / "edits.csv", **given).tables
  assert (tmp_path / "edits.csv").read_text() == CLEAN
  assert written.keys() <= set(reporting.table_names())


def edited(suite, task, *changes, physics="mujoco"):
  """Returns the world with a usual start in slot 0, and an edited one in 1."""
  usual = suite.brief(task)
  brief = task_lib.TaskSpec("", usual.goals, (), False, changes)
  world = suite.open([task], physics=physics, slots=2, edited=[(task, brief)])
  world.reset(0, task, 0)
  world.reset(1, task, 0, brief)
  return contextlib.closing(world)


def test_the_tabletops_layout_edits():
  suite = envs.load("tabletop_goal")
  with edited(
    *(suite, 0, task_lib.Change("swap", "cube_1", "ball")),
    task_lib.Change("remove", "cube_2"),
    task_lib.Change("recolour", "capsule", colour="cyan"),
  ) as world:
    before, after = scene.object_positions(world.qpos)
    np.testing.assert_array_equal(after[[2, 0]], before[[0, 2]])
    masks = world.observe([1], ["main", "wrist"], masks=True).masks
    assert world.instances.index("cube_2") not in masks
    assert world.state.colors[:, 3].tolist() == [3, 5]
  onto = tuple((before[2] - before[0])[:2] + 0.01)
  with pytest.raises(task_lib.UnplayableError, match="cube_1 and ball overlap"):
    edited(suite, 0, task_lib.Change("move", "cube_1", offset=onto))


@libero_files.needed
def test_table_5_is_built_in():
  suite = envs.load("libero_10")
  catalog = editing.resolve(edit_lists.read(edit_lists.BUILT_IN), [suite])
  found = [it[suite.name, task] for task, it in enumerate(catalog.values())]
  assert len(found) == 7
  assert (
    found[2].brief.instruction == "turn on the stove and put the frypan on it"
  )
  new = [
    set(task_lib.names_in(it.brief.asked))
    - set(task_lib.names_in(suite.brief(task).asked))
    for task, it in enumerate(found)
  ]
  assert new == [
    *({"ketchup_1"}, {"milk_1"}, {"chefmate_8_frypan_1"}, set()),
    *({"red_coffee_mug_1"}, {"white_yellow_mug_1"}, {"red_coffee_mug_1"}),
  ]
  assert [bool(it.remark) for it in found] == [task == 3 for task in range(7)]


@libero_files.needed
def test_liberos_layout_edits():
  suite, bowl, bottle = (
    envs.load("libero_goal"),
    "akita_black_bowl_1",
    "wine_bottle_1",
  )

  def place(world, name):
    first = world.model.joint(f"{name}_joint0").qposadr[0]
    return world.qpos[:, first : first + 3]

  with edited(
    *(suite, 8, task_lib.Change("swap", bowl, "cream_cheese_1")),
    task_lib.Change("move", "plate_1", offset=(0.04, 0.03)),
    task_lib.Change("remove", bottle),
    task_lib.Change("recolour", "plate_1", colour="blue"),
  ) as world:
    bowls, plates = place(world, bowl).copy(), place(world, "plate_1").copy()
    cheese = place(world, "cream_cheese_1")[0]
    np.testing.assert_allclose(bowls[1], [*cheese[:2], bowls[0, 2]], atol=2e-3)
    np.testing.assert_allclose(
      plates[1] - plates[0], [0.04, 0.03, 0], atol=2e-3
    )
    np.testing.assert_array_equal(world.qpos[0, :9], world.qpos[1, :9])
    seen = world.observe([1, 0], ["main"], masks=True)
    shown = [world.instances.index(bottle) in it for it in seen.masks]
    assert shown == [False, True]
    painted, plain = (
      image[mask == world.instances.index("plate_1")].mean(axis=0)
      for image, mask in zip(seen.images, seen.masks, strict=True)
    )
    assert painted[2] > 4 * painted[0] and plain[2] < plain[0] * 1.1
    world.step(np.tile([0.0] * 6 + [-1], (2, 5, 1)), np.full(2, 5))
    np.testing.assert_allclose(place(world, bowl), bowls, atol=5e-4)  # At rest.
  for offset, message in [
    (plates[0] - bowls[0], "overlap"),
    ((0.9, 0), "fell"),
  ]:
    with pytest.raises(task_lib.UnplayableError, match=message):
      edited(suite, 8, task_lib.Change("move", bowl, offset=tuple(offset[:2])))


def test_a_long_edit_is_refused_first_and_a_corrected_one_accepted(
  tmp_path, monkeypatch
):
  suite, file = envs.load("tabletop_goal"), tmp_path / "edits.csv"
  instant.skip_rollouts(monkeypatch)
  given = {"edits": file, "output_dir": tmp_path / "run", "report": False}

  def run(instruction, conditions=("baseline", "edit=polite"), trials=1):
    file.write_text(f"id,task,instruction\npolite,0,{instruction}")
    options = {"conditions": conditions, "tasks": [0], "trials": trials}
    return sweep.run(models.load(), suite, **options, **given)

  with pytest.raises(errors.UserError, match=r"edit=polite cannot .*Shorten"):
    run("please " * 200)
  assert not (tmp_path / "run").exists()

  run("lift it", ["baseline"])
  with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
    patch.setattr(job._Job, "run", lambda self: 1 / 0)
    run("lift ti", trials=3)
  results = run("lift it", ["edit=polite"])
  assert results.summary["episodes"].tolist() == [1, 1]
  (stored,) = store.read_manifest(results.folder).edits.values()
  assert stored["tabletop_goal"]["0"]["instruction"] == "lift it"


def test_a_prompt_leaves_room_for_the_longest_state(checkpoint):
  policy = toy.load_policy(checkpoint, state_in_prompt=True)
  images, state = np.zeros((2, 8, 8, 3), np.uint8), policy.statistics.state.high
  accepted = []
  for count in range(1, 200):
    with contextlib.suppress(errors.UserError):
      policy.check_instruction("the " * count)
      accepted.append(count)
  policy.prepare("the " * accepted[-1], images, state)
  with pytest.raises(errors.UserError, match="Shorten"):
    policy.prepare("the " * (accepted[-1] + 2), images, state)
