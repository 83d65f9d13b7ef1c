import itertools

import numpy as np
import pytest

from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.tokens import Role

IMAGE = {Role.MAIN_IMAGE, Role.WRIST_IMAGE}
STRUCTURE = {Role.BOS, Role.TEMPLATE, Role.NEWLINE}
TEXT = STRUCTURE | {Role.INSTRUCTION}
ACTION = {Role.ACTION}


def pairs(queries, keys):
  return set(itertools.product(queries, keys))


STACK = knockout.Stack(
  18, 8, frozenset(pairs(IMAGE | TEXT | ACTION, IMAGE | TEXT))
)


def blocked(label):
  return building.parse(label, STACK).knockout.blocked


def places(label):
  layers, heads = np.nonzero(blocked(label).any(axis=(2, 3)))
  return sorted(set(layers)), sorted(set(heads))


@pytest.mark.parametrize(
  ("label", "edges"),
  {
    "baseline": set(),
    "prefill": pairs(IMAGE, TEXT) | pairs(TEXT, IMAGE),
    "prefill_no_vl": pairs(IMAGE, TEXT) | pairs(TEXT, IMAGE),
    "prefill_no_image": pairs(TEXT, IMAGE),
    "gen_no_image": pairs(ACTION, IMAGE),
    "gen_no_text": pairs(ACTION, TEXT),
    "gen_no_instruction": {(Role.ACTION, Role.INSTRUCTION)},
    "gen_no_structure": pairs(ACTION, STRUCTURE),
    "gen_structure_only": pairs(ACTION, IMAGE | {Role.INSTRUCTION}),
    "gen_no_newline": {(Role.ACTION, Role.NEWLINE)},
    "gen_no_prompt": pairs(ACTION, {Role.TEMPLATE, Role.INSTRUCTION}),
    "action:wrist": {(Role.ACTION, Role.WRIST_IMAGE)},
    "instruction:image": pairs({Role.INSTRUCTION}, IMAGE),
    "gen_no_text+action:main": pairs(ACTION, TEXT | {Role.MAIN_IMAGE}),
  }.items(),
)
def test_each_name_blocks_its_edges_in_every_layer_and_head(label, edges):
  mask = blocked(label)
  assert (mask == mask[0, 0]).all()
  assert set(map(tuple, np.argwhere(mask[0, 0]))) == edges


@pytest.mark.parametrize(
  ("place", "layers", "heads"),
  [
    ("14w3", [13, 14, 15], range(8)),
    ("14", [14], range(8)),
    ("0w7", [0, 1, 2, 3], range(8)),
    ("17w5", [15, 16, 17], range(8)),
    ("14w1h5", [14], [5]),
    ("allh0h7", range(18), [0, 7]),
  ],
)
def test_places_are_clipped_and_never_shifted(place, layers, heads):
  assert places(f"gen_no_image@{place}") == (list(layers), list(heads))


def test_a_place_holds_for_the_unplaced_terms_before_it():
  window = blocked("gen_no_text@3w3")
  assert (
    blocked("prefill+gen_no_text@3w3") == blocked("prefill@3w3") | window
  ).all()
  assert (
    blocked("prefill@all+gen_no_text@3w3") == blocked("prefill") | window
  ).all()
  assert (
    blocked("gen_no_text@3w3+prefill") == blocked("prefill") | window
  ).all()


def test_every_swept_label_parses_back_to_its_own_mask():
  labels = [
    "baseline",
    "prefill@all+gen_no_text",
    "action:wrist",
    "prefill@2w1",
  ]
  swept = building.expand(labels, STACK, [7, "all", "1"], ["all", 3])
  assert [c.label for c in swept[:4]] == labels
  assert len(swept) == 2 + 2 * 2 * (1 + 18 + 18)
  for condition in swept:
    assert (blocked(condition.label) == condition.knockout.blocked).all()
  assert len({c.knockout.digest() for c in swept}) == len(swept)


def test_windows_without_all_leave_out_the_all_layer_condition():
  swept = building.expand(["baseline", "prefill"], STACK, [1])
  assert [c.label for c in swept] == ["baseline"] + [
    f"prefill@{i}w1" for i in range(18)
  ]


@pytest.mark.parametrize(
  ("window", "places"),
  [
    ("3s4", "0w3 4w3 8w3 12w3 16w3"),
    ("5s7", "0w5 7w5 14w5 17w5"),
    ("1s99", "0w1 17w1"),
  ],
)
def test_a_stride_skips_layers_but_reaches_the_last(window, places):
  swept = building.expand(["prefill"], STACK, [window])
  assert [condition.label for condition in swept] == [
    f"prefill@{place}" for place in places.split()
  ]


@pytest.mark.parametrize("window", ["3s0", "3s", "s2", "3s-1", "2s2"])
def test_a_bad_stride_is_refused(window):
  with pytest.raises(errors.UserError, match=r"3s2 is three|no middle"):
    labels_lib.check(["prefill"], [window])


def test_windows_that_change_nothing_are_reported(caplog):
  building.expand(["baseline", "prefill@1w1"], STACK, [3])
  assert "change nothing" in caplog.text


def test_equal_masks_share_a_digest():
  def digest(label):
    return building.parse(label, STACK).knockout.digest()

  assert digest("gen_no_image") == digest("action:wrist+action:main@9w35")
  assert digest("gen_no_image") != digest("gen_no_image@9w17")


def test_curve_points():
  assert labels_lib.curve_point("prefill") is None
  assert labels_lib.curve_point("prefill@allh2") is None
  assert labels_lib.curve_point("prefill+gen_no_text@3w7") == (
    "prefill+gen_no_text",
    3,
    7,
  )
  assert labels_lib.curve_point("prefill@3h2") == ("prefill@allh2", 3, 1)


@pytest.mark.parametrize(
  ("label", "message"),
  [
    ("gen_no_imag", "Did you mean 'gen_no_image'"),
    ("action:elbow", "Unknown role 'elbow'"),
    ("prefill+", "lacks a name"),
    ("prefill@", "not a place"),
    ("prefill@-1", "not a place"),
    ("prefill@w3", "not a place"),
    ("prefill@18w1", "layer=18 .* from 0 to 17"),
    ("prefill@3w2", "no middle"),
    ("prefill@3w0", "no middle"),
    ("prefill@3w1h8", "head=8 .* from 0 to 7"),
    ("baseline@3w1", "takes no layers"),
    ("image:action", "would block nothing"),
    ("action:proprio", "would block nothing"),
  ],
)
def test_bad_labels(label, message):
  with pytest.raises(errors.UserError, match=message):
    building.parse(label, STACK)
