"""Samples as users have them: lists, COCO and LIBERO's demonstrations."""

import json

import h5py
import numpy as np
from PIL import Image
import pytest

from tests import libero_files
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.probes.representations import banks
from vlatrace_jax.probes.representations import matching
from vlatrace_jax.probes.representations import pictures
from vlatrace_jax.probes.representations import sample_files
from vlatrace_jax.probes.representations import samples

CLEAN = 'image,text\n0.png,a café\n1.png,"a cat, asleep"\n2.png,NA\n3.png,007\n'
TEXTS = ["a café", "a cat, asleep", "NA", "007"]


@pytest.fixture
def folder(tmp_path):
  for number in range(6):
    pixels = np.random.RandomState(number).randint(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / f"{number}.png")
  return tmp_path


def read(path, content=None, **choice):
  if content is not None:
    path.write_bytes(content.encode() if isinstance(content, str) else content)
  found = sample_files.read(
    path, samples.Choice(**choice), None, catalog.instruction
  )
  return sorted(found, key=lambda it: it.id)


def facts(found):
  return [(it.id, it.prompt, it.group, it.digest) for it in found]


ENTRIES = [{"Image": f"{i}.png", "text": it} for i, it in enumerate(TEXTS)]
SAVED = {
  "semicolons": CLEAN.replace("e,t", "e;t").replace("png,", "png;"),
  "tabs": CLEAN.replace("e,t", "e\tt").replace("png,", "png\t"),
  "byte-order mark": "\ufeff" + CLEAN,
  "utf-16": CLEAN.encode("utf-16"),
  "windows": CLEAN.replace("\n", "\r\n"),
  "old mac": CLEAN.replace("\n", "\r"),
  "letter case": CLEAN.replace("image,text", " Image Path , TEXT"),
  "empty rows": CLEAN.replace("\n", "\n\n,\n"),
  "title": "My samples, December\n\n" + CLEAN,
  "spare columns": CLEAN.replace("\n", ",,\n"),
  "json lines": "\r\n\r\n".join(map(json.dumps, ENTRIES)),
  "json array": json.dumps(ENTRIES, indent=1),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_list_reads_alike_however_it_was_saved(folder, how):
  clean = read(folder / "clean.csv", CLEAN)
  assert [it.prompt for it in clean] == [f"A photo of {it}" for it in TEXTS]
  assert facts(read(folder / "saved.txt", SAVED[how])) == facts(clean)


@pytest.mark.parametrize(
  ("content", "message"),
  [
    (CLEAN.replace("2.png", "9.png"), r"line 4 .* image .*9\.png is missing"),
    (CLEAN.replace("2.png", "list.csv"), r"line 4 .*list\.csv cannot be read"),
    (CLEAN.replace('"', ""), "Line 3 .* more cells than the header"),
    (CLEAN.replace("NA", ""), "line 4 .* the text is missing"),
    (CLEAN + "3.png,007\n", "line 6 .* is at line 5 .* too"),
    (CLEAN.encode("cp1252"), "Line 2 .* is not UTF-8"),
    (CLEAN.partition("\n")[2], "no header row"),
    ("image,text\n", "has no rows"),
    (b"PK\x03\x04", "is a workbook"),
    ('{"image": "0.png", "text": "a"}\n{"image": ', "Line 2 .* not valid JSON"),
  ],
)
def test_a_bad_list_is_refused_with_its_line(folder, content, message):
  with pytest.raises(errors.UserError, match=message):
    read(folder / "list.csv", content)


def test_samples_that_share_a_picture_or_a_prompt_are_one_group(folder):
  rows = "0.png,a\n1.png,A\n1.png,b\n2.png,c\n"
  found = read(folder / "list.csv", f"image,instruction\n{rows}")
  assert [it.group for it in found] == ["0.png a"] * 3 + ["2.png c"]
  assert found[-1].prompt == "A photo of a robot c"


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(tmp_path, mode):
  pixels = np.zeros((1, 3, 4), np.uint8)
  pixels[..., 3] = 255, 0, 51
  Image.fromarray(pixels).convert(mode).save(tmp_path / "black.png")
  assert pictures.read(tmp_path / "black.png")[0, :, 1].tolist() == [
    0,
    255,
    204,
  ]
  pixels[..., :3] = 255
  Image.fromarray(pixels).convert(mode).save(tmp_path / "white.png")
  with pytest.raises(errors.UserError, match="white shape"):
    pictures.read(tmp_path / "white.png")


@pytest.mark.parametrize("name", ["grey.png", "grey.tiff"])
def test_16_bit_grey_keeps_its_shades(tmp_path, name):
  Image.fromarray(np.array([[0, 25700, 65535]], np.uint16)).save(
    tmp_path / name
  )
  shades = [[shade] * 3 for shade in (0, 100, 255)]
  assert pictures.read(tmp_path / name).tolist() == [shades]


def test_paths_may_start_where_the_authors_exporter_ran(folder, monkeypatch):
  clean = read(folder / "clean.csv", CLEAN)
  lines = [
    json.dumps({"image_path": f"{folder.name}/{number}.png", "text": text})
    for number, text in enumerate(TEXTS)
  ]
  exported = read(folder / "manifest.jsonl", "\n".join(lines))
  assert [one.digest for one in exported] == [one.digest for one in clean]
  # Other images of the same names are not taken for a list's own.
  monkeypatch.chdir(folder)
  (folder / "elsewhere").mkdir()
  with pytest.raises(errors.UserError, match="is missing"):
    read(folder / "elsewhere/list.csv", CLEAN)


def test_the_authors_simplest_banks_go_by_position(tmp_path):
  states = np.arange(18.0).reshape(6, 3)
  files = {}
  for name, count in {"a": 6, "b": 6, "short": 5}.items():
    arrays = {"text_pooled": states[:count].tolist()}
    files[name] = tmp_path / f"{name}.json"
    files[name].write_text(json.dumps({"metadata": {}, "arrays": arrays}))
  with pytest.raises(errors.UserError, match="as many rows"):
    matching.match("banks", [], files)
  del files["short"]
  shared = matching.match("banks", [], files)
  assert "in the same order" in shared.notes[0]
  bank = banks.read(files["a"]).select(shared.ids)
  np.testing.assert_array_equal(bank.views["text"], [states])


def test_coco_gives_each_image_once_and_a_larger_count_only_adds(folder):
  (folder / "val2017").symlink_to(folder)
  (folder / "annotations").mkdir()
  stored = {
    "images": [{"id": i, "file_name": f"{i}.png"} for i in range(6)],
    "annotations": [
      {"id": i, "image_id": i % 6, "caption": f"thing  {i}\n"}
      for i in reversed(range(12))
    ],
  }
  file = folder / "annotations/captions_val2017.json"
  found = read(file, json.dumps(stored))
  assert [it.prompt for it in found] == [
    f"A photo of thing {i}" for i in range(6)
  ]
  four, five = (set(facts(read(file, count=n))) for n in (4, 5))
  assert len(four) == 4 and four < five


def test_demonstration_frames_are_turned_as_for_a_policy(tmp_path):
  frames = np.zeros((3, 4, 4, 3), np.uint8)
  frames[:, 0, 1] = 255
  for task in ("KITCHEN_SCENE1_open_it", "shut_it"):
    with h5py.File(tmp_path / f"{task}_demo.hdf5", "w") as file:
      for demo in range(2):
        file[f"data/demo_{demo}/obs/agentview_rgb"] = frames
  found = read(tmp_path, count=8)
  assert len({it.id for it in found}) == 8
  assert {(it.group[:4], it.prompt) for it in found} == {
    ("KITC", "A photo of a robot open it"),
    ("shut", "A photo of a robot shut it"),
  }
  assert np.argwhere(found[0].image()[..., 0]).tolist() == [[3, 2]]
  (tmp_path / "cut_demo.hdf5").write_bytes(b"cut")
  with pytest.raises(errors.UserError, match=r"cut_demo\.hdf5 is not"):
    read(tmp_path)


@libero_files.needed
def test_libero_is_rendered_with_its_instructions():
  suite = envs.load("libero_goal")
  found = samples.rendered([suite], samples.Choice(20))
  assert len(found) == 20 and len({it.group for it in found}) == 10
  first, second = found[:2]
  task = int(first.group.rpartition("/")[2])
  assert first.prompt == f"A photo of a robot {suite.tasks[task].instruction}"
  assert first.image().shape == (256, 256, 3)
  assert 0 < np.abs(first.image().astype(int) - second.image()).mean() < 20
