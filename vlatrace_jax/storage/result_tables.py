"""Reads back a CSV file of results that a report is made from."""

from collections.abc import Collection
import io
import pathlib

import pandas

from vlatrace_jax import errors


def read(
  file: pathlib.Path,
  *,
  columns: Collection[str],
  text_columns: Collection[str] = (),
  rows: int | None = None,
) -> pandas.DataFrame:
  """Returns a table, or refuses one that is not whole.

  Args:
    file: A table that its command writes again from the folder's arrays.
    columns: Some that it must have.
    text_columns: Those that are never numbers, whatever they look like.
    rows: How many it was written with, if that is known.

  Returns:
    The table, which has at least one row.
  """
  try:
    content = file.read_bytes()
    # pandas reads on past zeroed bytes, and takes half a number for a whole.
    if b"\0" in content or not content.endswith(b"\n"):
      raise ValueError("it is cut short or has zeroed bytes")
    table = pandas.read_csv(
      io.BytesIO(content),
      dtype=dict.fromkeys(text_columns, str),
      keep_default_na=False,
      na_values=[""],
    )
    if missing := [name for name in columns if name not in table]:
      raise ValueError(f"it lacks the column {missing[0]}")
    if table.empty or rows not in (None, len(table)):
      raise ValueError(f"it has {len(table)} rows of {rows or 'one or more'}")
  except (FileNotFoundError, ValueError) as error:
    raise errors.UserError(
      f"{file} is missing or damaged ({str(error).strip()}). Run the command "
      "that made it again, which writes it from what the folder holds."
    ) from None
  return table
