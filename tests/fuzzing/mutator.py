"""Seeded damage to tables, words, bytes and archives. `rng` is a random.Random."""

import copy
import io
import json
import math
import re
import zipfile

import numpy as np

NUMBERS = [
    *(0, 1, -1, 2, 3, 7, 255, 256, 8192, 65536, 2**31 - 1, 2**31, -(2**31), 2**63, 10**400),
    *(0.0, -0.0, 0.5, -1.5, 1e-320, 1e-45, 1e-20, 1e9, 1e19, 3e38, -3e38, 1e39, 1e308),
    *(math.nan, math.inf, -math.inf),
]
TEXTS = [
    *("", " ", "x", "?", "0", "-1", "nan", "1e999", "\u00b2", "\u0663", "9" * 5000, "a" * 5000),
    *("\0", "\n", "\ud800", "'\"", ".", "..", "/", "a/b", "*", "class*999999999", "object"),
]
#: Stands for nesting that no writer could recurse through.
_DEEP = "<deep>"
_OTHERS = [None, True, False, [], {}, [[]], [None], {"": None}, _DEEP]
_PIECES = [
    b"\0",
    b"\xff",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    b"[" * 3000,
]
_PIECES += [bytes([one]) for one in b"\n\r\t \"'\\[]{}(),:=-.#&*!e9"]


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)


def table(rng, content):
    """One to three entries are replaced, dropped, renamed, wrapped or repeated."""
    root = [copy.deepcopy(content)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        value, step = holder[key], rng.randrange(10)
        if step == 0 and holder is not root:
            del holder[key]
        elif step == 1 and isinstance(holder, dict):
            holder[rng.choice(TEXTS)] = holder.pop(key)
        elif step == 2:
            holder[key] = value * 2 if isinstance(value, list) else [value]
        else:
            alike = TEXTS if isinstance(value, str) else NUMBERS
            pools = [alike, alike, NUMBERS, TEXTS, _OTHERS, [other[other_key]]]
            holder[key] = copy.deepcopy(rng.choice(rng.choice(pools)))
    return root[0]


def raw(rng, content):
    """Bytes are changed, put in, cut out or cut off."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(content) + 1)
        piece = rng.choice([rng.randbytes(1), rng.choice(_PIECES), b""])
        length = rng.choice([0, len(piece), len(piece), rng.randrange(20), len(content)])
        content[start : start + length] = piece
    return bytes(content)


def words(rng, text):
    """A word or a number becomes an odd one, or the bytes are damaged."""
    if rng.random() < 0.25:
        return raw(rng, text.encode())
    parts = re.split(r"([0-9.]+|[A-Za-z_]+)", text)
    for _ in range(rng.choice([1, 1, 2])):
        parts[rng.randrange(1, len(parts), 2)] = str(rng.choice([*NUMBERS, *TEXTS, *parts]))
    return "".join(parts).encode(errors="surrogatepass")


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    if value is None:
        return "1979-05-27"  # TOML has dates where JSON has null.
    return repr(value) if isinstance(value, float) else json.dumps(value)


def _toml_file(content):
    pairs = content.items() if isinstance(content, dict) else [("format", content)]
    return "".join(f"{_toml(key)} = {_toml(value)}\n" for key, value in pairs)


def _written(rng, content, write):
    if rng.random() < 0.15:
        return raw(rng, write(content).encode())
    depth = rng.choice([40, 400, 4000])
    return write(table(rng, content)).replace(f'"{_DEEP}"', "[" * depth + "]" * depth).encode()


def as_json(rng, content):
    return _written(rng, content, json.dumps)


def as_toml(rng, content):
    return _written(rng, content, _toml_file)


def values(rng, array):
    """Of the same shape and type, with odd numbers in a few places or in many."""
    result, step = array.copy(), rng.choice([1, 2, 3, 7, array.size + 1])
    with np.errstate(all="ignore"):
        for _ in range(rng.randint(1, 3)):
            number = rng.choice([one for one in NUMBERS if one != 10**400])
            start = rng.randrange(min(step, array.size) or 1)
            result.reshape(-1)[start::step] = np.float64(number).astype(array.dtype)
    return result


def array(rng, content):
    """With other values, another shape or another type."""
    if content.dtype.kind in "fiu" and rng.random() < 0.6:
        return values(rng, content)
    if rng.random() < 0.5:
        dtype = rng.choice(["f2", "f8", ">f4", "i1", "u8", "?", "c8", "U3"])
        return np.ones(content.shape, dtype)
    shape = list(content.shape) or [1]
    axis = rng.randrange(len(shape))
    shape[axis : axis + 1] = rng.choice([[], [0], [1], [shape[axis] + 1], [shape[axis], 1]])
    return np.resize(content, shape)


def archive(rng, content, damage):
    """`damage(name, bytes)` gives the new bytes of one member. Or the zip itself is damaged."""
    if rng.random() < 0.2:
        return raw(rng, content)
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result, "w") as new:
        chosen = rng.choice(old.namelist())
        for name in old.namelist():
            member = old.read(name)
            new.writestr(name, damage(name, member) if name == chosen else member)
    return result.getvalue()
