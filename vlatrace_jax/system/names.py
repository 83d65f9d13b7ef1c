"""File names for users' names, which results show as they were typed."""

import hashlib
import re
import unicodedata

# File systems take 255 bytes. The rest is for what callers put around a name.
_LONGEST_BYTES, _READABLE_BYTES = 160, 100
_SAFE = re.compile(r"\w([\w .+=@-]*[\w+=@-])?")


def file_name(text: str, *, ignoring_case: bool = False) -> str:
  """Returns a name that any file system takes, and that no other text gets.

  Args:
    text: Anything. If it is safe already, it stays as it is.
    ignoring_case: Whether the names of `A` and `a` must differ by more than
      their case, which macOS does not see.

  Returns:
    The text, or else its readable part, `~` and a digest of the whole.
  """
  content = text.encode(errors="surrogatepass")
  if (
    _SAFE.fullmatch(text)
    and len(content) <= _LONGEST_BYTES
    and unicodedata.is_normalized("NFC", text)
    and not (ignoring_case and text != text.casefold())
  ):
    return text
  readable = re.sub(r"[^\w+=@-]+", "-", text).strip("-").encode()
  start = readable[:_READABLE_BYTES].decode(errors="ignore")
  # No safe text has a `~`, so none can be taken for such a name.
  return f"{start or '_'}~{hashlib.sha256(content).hexdigest()[:12]}"


def slug(text: str) -> str:
  """Returns a text's ASCII letters and digits. Several texts may share them."""
  return re.sub(r"[^\w-]+", "-", text, flags=re.ASCII).strip("-")[-60:] or "_"
