"""A text file's bytes as a string, however it was saved."""

import codecs
import re
import unicodedata
from pathlib import Path

from charset_normalizer import from_bytes, is_binary

MAX_BYTES = 256 * 2**20
_HEAD = 16384
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def check_size(path: Path, size: int) -> None:
    """Refuse more text than is safe to read into memory."""
    if size > MAX_BYTES:
        raise ValueError(
            f"{path} holds over {MAX_BYTES >> 20} MiB of text, the limit for data that is read into memory: "
            "use a part of it, or a dataset of your own"
        )


def is_text(path: Path) -> bool:
    """Whether a file is text in any encoding, so that one in an unnamed encoding is refused and not skipped."""
    with path.open("rb") as file:
        head = file.read(_HEAD)
    return not all(is_binary(head[: _HEAD - cut], enable_fallback=True) for cut in range(4))  # it may end mid-character


def read_text(path: Path, encoding: str | None) -> str:
    """A file's text, with line feeds for line ends. `encoding` is allowed beside Unicode's: a folder may mix both."""
    try:
        named = [] if encoding is None else [codecs.lookup(str(encoding)).name]
    except LookupError:
        raise ValueError(f"data.encoding={encoding} is not known: use a name such as cp1252 or gb18030") from None
    check_size(path, path.stat().st_size)
    raw = path.read_bytes()
    # The threshold is how odd a text may look. The default refuses emoji and markup in an encoding that was named.
    allowed, threshold = _UNICODE + named, 0.5 if named else 0.2
    match = from_bytes(raw, cp_isolation=allowed, threshold=threshold, preemptive_behaviour=False).best()
    if match is None:
        raise _not_text(path, raw, named[0] if named else "utf-8")
    # Byte-order marks turn up inside joined files, zeros in fixed-width exports, and Ctrl-Z at the end of DOS files.
    return _line_feeds(str(match)).replace("\ufeff", "").replace("\0", "").rstrip("\x1a")


def _not_text(path: Path, raw: bytes, codec: str) -> ValueError:
    where = f"{path} does not read as {codec} text"
    try:
        raw.decode(codec)
    except UnicodeDecodeError as error:
        line = _line_feeds(raw[: error.start].decode(codec, "replace")).count("\n") + 1
        where = f"{path}, line {line}: byte 0x{raw[error.start]:02x} is not valid {codec}"
    return ValueError(
        f"{where}. If it is an Office document, a PDF or an archive, save it as text or CSV, or unpack it. If it is "
        "text, save it as UTF-8, or name its encoding, as in data.encoding=cp1252 (Western European), gb18030 or big5 "
        "(Chinese), cp932 (Japanese), cp949 (Korean) or cp1251 (Cyrillic)"
    )


def _line_feeds(text: str) -> str:
    # Python's csv module writes \r\r\n on Windows unless told not to.
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def tidy(text: str) -> str:
    """One spelling for what looks the same: composed accents and ordinary spaces."""
    if not text.isascii():
        # JSON can hold half an emoji, which tokenizers refuse.
        text = HALF_CHARACTER.sub("\ufffd", unicodedata.normalize("NFC", text))
        text = text.replace("\xa0", " ").replace("\u202f", " ")
    return _line_feeds(text).replace("\0", "")  # JSON keeps both as escapes until it is parsed
