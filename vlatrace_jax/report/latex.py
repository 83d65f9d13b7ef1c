"""Tables as LaTeX, in which every text stays a text."""

from collections.abc import Sequence

_COMMANDS = {
  "\\": r"\textbackslash{}",
  "~": r"\textasciitilde{}",
  "^": r"\textasciicircum{}",
  "<": r"\textless{}",
  ">": r"\textgreater{}",
  "|": r"\textbar{}",
  "π": r"$\pi$",
}
_ESCAPES = str.maketrans(
  _COMMANDS | {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
)


def escape(text: str) -> str:
  """Returns a text on one line, with no active character left."""
  return " ".join(text.split()).translate(_ESCAPES)


def table(rows: Sequence[Sequence[str]], caption: str) -> str:
  """Returns a float that needs no package."""
  # Braces keep a leading [ or * from being read as part of the \\ before it.
  head, *body = (
    " & ".join(f"{{{escape(cell)}}}" for cell in row) + r" \\" for row in rows
  )
  lines = [
    r"\begin{table}",
    r"\centering",
    rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}",
    r"\hline",
    head,
    r"\hline",
    *body,
    r"\hline",
    r"\end{tabular}",
    rf"\caption{{{escape(caption)}}}",
    r"\end{table}",
    "",
  ]
  return "\n".join(lines)
