"""A text file's bytes as a string, however it was saved."""

import codecs
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 256 * 2**20
_HEAD = 4096
_MARKS = {  # UTF-32's first, since one of them starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_SIGNATURES = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "an Office document or a ZIP archive: save it as text or CSV, or unpack it",
    (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed: unpack it",
    (b"%PDF-", b"{\\rtf"): "a formatted document: save it as plain text",
}
_CONTROL = re.compile(rb"[\x01-\x07\x0e-\x19\x1c\x1d]")  # a tenth of random bytes, and next to none of a text
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{path} holds over {MAX_BYTES >> 20} MiB of text, the limit for data that is read into memory: "
            "use a part of it, or a dataset of your own"
        )


def _codec(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        "".encode(str(encoding))
    except LookupError:
        raise ValueError(f"data.encoding={encoding} is not known: use a name such as cp1252 or gb18030") from None
    return codecs.lookup(str(encoding)).name


def _evident(head: bytes) -> str | None:
    """The encoding that a byte-order mark gives away, or UTF-16's zero beside each Latin letter."""
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) <= max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def why_not_text(path: Path, encoding: str | None) -> str | None:
    """What the file is instead, judged by its start."""
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if known := next((what for starts, what in _SIGNATURES.items() if head.startswith(starts)), None):
        return known
    if head.startswith(tuple(_MARKS)) or (_codec(encoding) or "").startswith(("utf-16", "utf-32")):
        return None
    if len(_CONTROL.findall(head)) > len(head) / 50:
        return "not text: give a text file. For UTF-16 without a byte-order mark, set data.encoding=utf-16-le"
    return None


def read_text(path: Path, encoding: str | None) -> str:
    """Lines end in a line feed. `encoding` is for files that are not evidently Unicode, so a folder may mix both."""
    codec = _codec(encoding)
    check_size(path, path.stat().st_size)
    if what := why_not_text(path, encoding):
        raise ValueError(f"{path} is {what}")
    # Byte-order marks turn up inside joined files, zeros in fixed-width exports, and Ctrl-Z at the end of DOS files.
    return _line_feeds(_decode(path, codec)).replace("\ufeff", "").replace("\0", "").rstrip("\x1a")


def _decode(path: Path, codec: str | None) -> str:
    raw = path.read_bytes()
    evident = _evident(raw[:_HEAD])
    if codec and not evident and not codec.startswith("utf") and not raw.isascii():
        with suppress(UnicodeDecodeError):
            return raw.decode()  # other encodings are almost never valid UTF-8 by chance
    used = evident or codec or "utf-8"
    try:
        return raw.decode(used)
    except UnicodeDecodeError as error:
        line = _line_feeds(raw[: error.start].decode(used, "replace")).count("\n") + 1
        way_out = (
            "The file is damaged, or joins files of different encodings: save it again as UTF-8"
            if evident
            else "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1252 (Western European), "
            "gb18030 or big5 (Chinese), cp932 (Japanese), cp949 (Korean), cp1251 (Cyrillic) or utf-16-le"
        )
        raise ValueError(f"{path}, line {line}: byte 0x{raw[error.start]:02x} is not valid {used}. {way_out}") from None


def _line_feeds(text: str) -> str:
    # Python's csv module writes \r\r\n on Windows unless told not to.
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def tidy(text: str) -> str:
    """One spelling for what looks the same: composed accents and ordinary spaces."""
    if not text.isascii():
        # JSON can hold half an emoji, which tokenizers refuse.
        text = _HALF_CHARACTER.sub("\ufffd", unicodedata.normalize("NFC", text))
        text = text.replace("\xa0", " ").replace("\u202f", " ")
    return _line_feeds(text).replace("\0", "")  # JSON keeps both as escapes until it is parsed
