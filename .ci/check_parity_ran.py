"""Fails if a parity test skipped although the reference folder has its case."""

import sys
from xml.etree import ElementTree

# As in tests/parity/reference.py. A folder may hold only models, or episodes.
_ABSENT = "the reference folder holds no"


def main(junit_file: str) -> str | None:
  """Returns what is wrong with a test run, if anything."""
  ran = 0
  for test in ElementTree.parse(junit_file).iter("testcase"):
    if test.get("classname", "").startswith("tests.parity."):
      skipped = test.find("skipped")
      if skipped is None:
        ran += 1
      elif _ABSENT not in skipped.get("message", ""):
        return f"{test.get('name')} skipped: {skipped.get('message')}"
  print(f"{ran} parity tests ran.")
  return None if ran else "No parity test ran."


if __name__ == "__main__":
  sys.exit(main(sys.argv[1]))
