"""The report in a browser and in print, and its tables in LaTeX."""

import base64
import contextlib
import pathlib
import random
import shutil
import subprocess

import pandas
from playwright import sync_api
import pytest

from tests import planted
from vlatrace_jax.probes import reporting
from vlatrace_jax.report import explorer
from vlatrace_jax.report import latex
from vlatrace_jax.storage import store
from vlatrace_jax.system import lists

needs_chromium = pytest.mark.skipif(
  not shutil.which("chromium"), reason="No chromium"
)
needs_latex = pytest.mark.skipif(
  not shutil.which("pdflatex"), reason="No pdflatex"
)
HOSTILE = "</script><img src=x onerror=alert(1)> it's $(rm)"
WINDOWS = [
  f"gen_no_image@{layer}w{width}" for width in (1, 3) for layer in (0, 1)
]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
  """Each effect spares the first start, whose episodes therefore end alike."""
  folder = tmp_path_factory.mktemp("page") / "it's a run"
  successes = {"baseline": 40, "gen_no_image": 1, "gen_no_text": 39}
  successes |= dict.fromkeys(WINDOWS, 1) | {"edit=odd": 4}
  record = planted.record(folder, list(successes), planted.by_counts(successes))
  edit = {
    "instruction": HOSTILE,
    "goals": {"old": []},
    "changes": [],
    "remark": "",
  }
  record.manifest.edits[record.manifest.conditions["edit=odd"]] = {
    "kitchen": {str(task): edit for task in range(4)}
  }
  planted.add_details(
    record, [key for key in record.entries if key[2:] == (2, 0)]
  )
  (folder / "videos").mkdir()
  (folder / "videos/large.failure.mp4").write_bytes(bytes(4_000_000))
  reporting.publish(record)
  return folder


@contextlib.contextmanager
def opened(file, width):
  """Yields the page, and fails if it complains or asks for another file."""
  with sync_api.sync_playwright() as playwright:
    browser = playwright.chromium.launch(
      executable_path=shutil.which("chromium"),
      args=["--host-resolver-rules=MAP * ~NOTFOUND"],
    )
    page = browser.new_page(viewport={"width": width, "height": 800})
    complaints, requests = [], []
    for event in ("console", "pageerror", "dialog"):
      page.on(event, lambda complaint: complaints.append(complaint))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    yield page
    browser.close()
  assert not complaints
  assert {url for url in requests if not url.startswith("data:")} == {
    file.as_uri()
  }


def headings(page):
  return page.locator(".panel h4").all_inner_texts()


@pytest.mark.slow
@needs_chromium
@pytest.mark.parametrize("width", [1280, 390])
def test_a_reader_follows_a_finding_to_a_start_that_differs(
  report, tmp_path, width
):
  alone = pathlib.Path(shutil.copy(report / store.REPORT, tmp_path))
  with opened(alone, width) as page:
    finding = page.locator(".findings li", has_text="There, one layer costs")
    finding.get_by_role("link").click()
    figure = page.locator("figure:target")
    assert "one window of layers" in figure.inner_text()
    sync_api.expect(figure).to_be_in_viewport()
    sync_api.expect(page.get_by_role("navigation")).to_be_in_viewport()
    for label in WINDOWS:  # Both widths have the same rate at each layer.
      figure.get_by_title(label, exact=True).click()
      assert page.locator(".panel h3").inner_text() == label
      assert headings(page) == [
        "baseline: succeeded, after 20 steps",
        f"{label}: touched nothing, after 50 steps",
      ]
      page.get_by_role("button", name="Close").click()
    figure.get_by_title(WINDOWS[0], exact=True).click()
    panel = page.locator(".panel")
    assert panel.locator("img").count() == panel.locator("svg").count() == 2
    assert (
      f"""it'"'"'s a run' --condition={WINDOWS[0]} --task=2 --trial=0"""
      in panel.inner_text()
    )
    hand = panel.locator("polyline").last
    panel.get_by_role("slider").fill("3")
    assert len(hand.get_attribute("points").split()) == 3

    panel.get_by_label("Condition").select_option(label="edit=odd")
    told = panel.locator("p", has_text="Task:").all_inner_texts()
    assert told == ["Task: fetch cup 2", f"Task: {HOSTILE}"]
    assert panel.evaluate("node => node.scrollWidth <= node.clientWidth")
    page.keyboard.press("Escape")

    page.evaluate(
      "document.querySelectorAll('details.table').forEach(one => one.open = "
      "true)"
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".wide").evaluate_all(
      "nodes => nodes.every(node => node.scrollWidth <= node.clientWidth)"
    )
    # Every link works in a copy that was sent alone.
    assert not page.locator("a").evaluate_all(
      "links => links.filter(link => "
      "!/^(#|data:)/.test(link.getAttribute('href')))"
    )
    for name in ("figures/layers_kitchen.pdf", "tables/windows.tex"):
      link = page.locator(f"a[download='{name.partition('/')[2]}']")
      embedded = base64.b64decode(link.get_attribute("href").partition(",")[2])
      assert embedded == (report / name).read_bytes()


@pytest.mark.slow
@needs_chromium
def test_the_same_by_keyboard_and_every_table_in_print(report):
  with opened(report / store.REPORT, 1280) as page:
    focused = page.locator(":focus")
    finding = page.locator(".findings li", has_text="falls from 40 to 1 of 40")
    finding.get_by_role("link").focus()
    for key in ("Enter", "Tab", "Tab"):  # The figure, and its first two dots.
      page.keyboard.press(key)
    assert focused.get_attribute("title") == "gen_no_image"
    page.keyboard.press("Enter")
    assert headings(page)[1].startswith("gen_no_image: touched nothing")
    page.keyboard.press("Escape")
    assert not page.locator(".panel").is_visible()
    assert focused.get_attribute("title") == "gen_no_image"

    page.locator(".explorer select").focus()
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
      page.keyboard.press(key)
    assert (
      "--condition=gen_no_image --task=0 --trial=1"
      in page.locator(".panel").inner_text()
    )
    page.keyboard.press("Escape")
    assert "gen_no_image, task 0, trial 1" in focused.get_attribute("title")

    visible = "tables => tables.filter(table => table.checkVisibility()).length"
    tables = page.locator("table")
    assert tables.evaluate_all(visible) < tables.count()
    page.emulate_media(media="print")
    assert tables.evaluate_all(visible) == tables.count()


def test_a_full_explorer_takes_the_starts_that_differ_first(
  tmp_path, monkeypatch
):
  monkeypatch.setattr(explorer, "MOST_PATHS", 7)
  successes = {"baseline": 40, "prefill": 37}
  record = planted.record(
    tmp_path, list(successes), planted.by_counts(successes)
  )
  (section,) = explorer.sections(planted.content(record)[0])
  (suite,) = section.blocks[-1].data["suites"]
  starts = sorted(name.split(" ", 1)[1] for name in suite["episodes"])
  assert starts == ["0 0", "1 9", "1 9", "2 9", "2 9", "3 9", "3 9"]
  assert [len(cell["outcomes"]) for cell in suite["cells"]] == [40, 40]


def compile_article(folder, floats):
  """Returns LaTeX's log, of an article that loads no package."""
  body = "\n".join(floats)
  (folder / "paper.tex").write_text(
    f"\\documentclass{{article}}\\begin{{document}}\n{body}\\end{{document}}",
    encoding="utf-8",
  )
  subprocess.run(
    ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"],
    cwd=folder,
    check=True,
    capture_output=True,
  )
  return (folder / "paper.log").read_text(errors="replace")


@pytest.mark.slow
@needs_latex
def test_latex_tables_fit_an_article(report, tmp_path):
  rng = random.Random(0)
  texts = [
    "",
    "-12.5 [-100.0, 33.3], undecided",
    "prefill@all+gen_no_image@14w3+background_mosaic",
    "0123456789abcdef" * 4,
    "W" * 30,
    "pick up the black bowl between the plate and the ramekin " * 2,
    "=1+1 <b> [x] \\ 50% π",
  ]
  floats = [file.read_text() for file in report.glob("tables/*.tex")]
  for number in range(25):
    columns = [rng.sample(texts, 2) for _ in range(rng.choice([1, 2, 5, 12]))]
    rows = [
      [rng.choice(column) for column in columns]
      for _ in range(rng.choice([2, 60]))
    ]
    floats.append(latex.table(rows, "A caption.", f"t{number}") + "\\clearpage")
  assert all("\\label{tab:" in text for text in floats)
  log = compile_article(tmp_path, floats)
  for fault in ("Overfull", "Float too large", "multiply defined"):
    assert fault not in log


def test_a_negative_number_is_no_formula(tmp_path):
  numbers = ["-2.5", "-2.5 [-12.9, 6.5], undecided", "-3.0% [-9.1, 2.0]"]
  formulas = ["-2+3", "-1+cmd|' /C calc'!A0", "-x", "=1"]
  lists.write(
    tmp_path / "a.csv", pandas.DataFrame({"text": numbers + formulas})
  )
  written = list(pandas.read_csv(tmp_path / "a.csv")["text"])
  assert written == numbers + [f"'{formula}" for formula in formulas]
