"""Tells how an editor or a shell saved a text file."""

import codecs
import re


def encoding_of(content: bytes) -> str:
    """By its byte order mark, or by the zeros that UTF-16 puts beside ASCII. Else UTF-8."""
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if re.match(rb"([\t-~]\0){2}", content):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[\t-~]){2}", content) else "utf-8-sig"
