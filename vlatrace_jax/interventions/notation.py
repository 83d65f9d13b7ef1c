"""The small pieces of a label: brackets, and lists of numbers."""

from collections.abc import Collection, Iterable
import re

from vlatrace_jax import errors

# Such as `7`, `2-5` or `0_2_5-7`. A comma would end the label in a flag.
NUMBERS = r"\d{1,4}(?:-\d{1,4})?(?:_\d{1,4}(?:-\d{1,4})?)*"


def split(text: str, separator: str) -> list[str]:
  """Splits a text at a character, except between square brackets."""
  parts, depth = [""], 0
  for character in text:
    depth += (character == "[") - (character == "]")
    if character == separator and depth <= 0:
      parts.append("")
    else:
      parts[-1] += character
  return parts


def bracket(text: str) -> str:
  """Protects a value in which `split` would find a separator."""
  return f"[{text}]" if re.search("[+@:]", text) else text


def unbracket(text: str) -> str:
  """Undoes `bracket`."""
  return text[1:-1] if text.startswith("[") and text.endswith("]") else text


def read_numbers(text: str) -> tuple[int, ...]:
  """Reads what `NUMBERS` matches. Both ends of a range are included."""
  numbers: set[int] = set()
  for part in text.split("_"):
    first, _, last = part.partition("-")
    if int(last or first) < int(first):
      raise errors.UserError(
        f"The range {part} is empty. Write the smaller number first."
      )
    numbers.update(range(int(first), int(last or first) + 1))
  return tuple(sorted(numbers))


def write_numbers(numbers: Iterable[int]) -> str:
  """Undoes `read_numbers`."""
  return "_".join("-".join(map(str, ends)) for ends in ranges_of(numbers))


def spell(numbers: Iterable[int]) -> str:
  """Returns numbers as `0 to 3, 5`."""
  return ", ".join(" to ".join(map(str, ends)) for ends in ranges_of(numbers))


def in_words(noun: str, numbers: Collection[int]) -> str:
  """Returns `layer 3` or `layers 0 to 3, 5`."""
  return f"{noun}{'s' * (len(numbers) > 1)} {spell(numbers)}"


def ranges_of(numbers: Iterable[int]) -> list[list[int]]:
  """Returns each run of numbers as its first one, and any last one."""
  ranges: list[list[int]] = []
  for number in sorted(numbers):
    if ranges and ranges[-1][-1] == number - 1:
      ranges[-1][1:] = [number]
    else:
      ranges.append([number])
  return ranges


def check_numbers(name: str, given: object) -> tuple[int, ...]:
  """Returns an argument such as `layers=[2, 3]` in order, or () for None."""
  if given is None:
    return ()
  is_list = isinstance(given, Iterable) and not isinstance(given, str)
  values = list(given) if is_list else [given]  # type: ignore[call-overload]
  if not values:
    raise errors.UserError(
      f"{name} is empty. Name some, or leave it out for all."
    )
  return tuple(
    sorted({errors.check_count(name, value, least=0) for value in values})
  )
