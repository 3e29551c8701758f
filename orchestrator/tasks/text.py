"""Text as people save it: with a byte-order mark, in UTF-16, or with Windows line ends."""

import codecs
import tomllib
from typing import Any

from actors.errors import BadInputError

_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def decode_text(data: bytes, where: str) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{where} line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInputError(f"{where} line {line}: not UTF-8 text (it has a NUL byte). Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(data: bytes, where: str) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_text(data, where))
    except tomllib.TOMLDecodeError as error:
        raise BadInputError(f"{where}: not valid TOML: {error}.") from None


def runnable(name: str, data: bytes) -> bytes:
    """A script as bash needs it. Any other file keeps its bytes, which a test may depend on."""
    if name.lower().endswith((".sh", ".bash")) and data.startswith(tuple(_MARKS)):
        return decode_text(data, name).encode()
    bare = data.removeprefix(codecs.BOM_UTF8)
    if (name.lower().endswith((".sh", ".bash")) or bare.startswith(b"#!")) and b"\0" not in bare:
        return bare.replace(b"\r\n", b"\n") if b"\n" in bare else bare.replace(b"\r", b"\n")
    return data
