"""Structure-aware file mutations, which keep checksums valid so that they reach the parsers."""

import ast
import bz2
import gzip
import io
import json
import lzma
import math
import pickle
import pickletools
import re
import struct
import tarfile
import zipfile
from collections.abc import Callable
from compression import zstd
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

import numpy as np

_NUMBERS = (
    0,
    1,
    -1,
    2,
    3,
    255,
    2**16 - 1,
    2**27,
    2**31 - 1,
    2**32 - 1,
    2**40,
    2**63 - 1,
    2**64 - 1,
)
_TEXTS = ("", ".", "..", "/", "../x", "\0", "é", "-1", "1e9", "nan", "a.b.c", "9" * 5000)
_VALUES: tuple[Any, ...] = (*_NUMBERS, *_TEXTS, None, True, 0.5, math.nan, [], [[]], {}, [0] * 70)
_FLOATS = (math.nan, math.inf, -math.inf, 0, 1e-40, 1e4, 6e4, 1e19, 3e38, 1e300)
_DTYPES: tuple[Any, ...] = (
    *("<f2", ">f2", ">f4", "<f8", ">f8", "<f16", "<c8", "<i8", "|u1", "|b1", "|O", "<M8[s]", "T"),
    *("<U0", "<U1", ">U9", "|S0", "|S4", "|V0", "|V4", "(3,)<f4", "(0,)<f4", "<f4,<f4"),
    *([], [("a", "<f4")], [("a", "|O")], [("a", "<f4", (2**20, 0))], ("<f4", (1,))),
)
_MEMBER_NAMES = (
    *("all.npy", "park.npy", "park.ids.npy", "park.observed.npy", "all.ids.npy", "street.npy"),
    *("all.observed.npy", "a.zip", "a/data.pkl", "a/", ".npy", "../park.npy", "é\\S0.NPY"),
)
_OPCODES = (
    *(bytes([code]) for code in b"()]}012NRabdelstuoQ\x81\x85\x86\x87\x8f\x90\x91\x92\x94\x97\x98"),
    *(b"h" + bytes([memo_index]) for memo_index in range(24)),
    b"r\xff\xff\xff\x0f",
    b"\x96" + (2**29).to_bytes(8, "little"),
    # A list that holds itself many times, a tuple of 2^40 leaves, and a very deep one.
    b"]q\xf0(" + b"h\xf0" * 200 + b"e",
    b"N" + b"q\xf1h\xf1\x86" * 40,
    b"N" + b"\x85" * 200_000,
    *(
        f"c{name}\n".replace(" ", "\n").encode()
        for name in (
            *("builtins bytearray", "builtins set", "collections OrderedDict", "_codecs encode"),
            *("numpy dtype", "torch Size", "torch Tensor", "torch ComplexFloatStorage"),
            *("torch BoolStorage", "torch.storage UntypedStorage", "torch FloatTensor"),
        )
    ),
)
_MAX_ARRAY_BYTES = 2**22

_ZIP_METHODS = (
    zipfile.ZIP_STORED,
    zipfile.ZIP_DEFLATED,
    zipfile.ZIP_BZIP2,
    zipfile.ZIP_LZMA,
    zipfile.ZIP_ZSTANDARD,
)

Mutation = Callable[[bytes, Random], bytes]


def mutate_content(content: bytes, random: Random) -> bytes:
    if random.random() < 0.85:
        for signature, mutation in _MUTATIONS_BY_SIGNATURE.items():
            if re.match(signature, content, re.DOTALL):
                # An earlier mutation may have left it too damaged to parse.
                with suppress(Exception):
                    return mutation(content, random)
                break
    return _mutate_bytes(content, random)


def _mutate_bytes(content: bytes, random: Random) -> bytes:
    # Headers and directories lie at the ends.
    end_distance = random.randrange(min(len(content), 300) + 1)
    offset = random.choice(
        (end_distance, len(content) - end_distance, random.randrange(len(content) + 1))
    )
    width = random.choice((1, 2, 4, 8))
    before, after = content[:offset], content[offset + width :]
    damaged: bytes = random.choice(
        (
            before,
            before + after,
            before + random.randbytes(width) + after,
            before + random.randbytes(width) + content[offset:],
            before + _pick_number_bytes(random, width) + after,
            before + content[random.randrange(offset + 1) :],
        )
    )
    return damaged


def _pick_number_bytes(random: Random, width: int) -> bytes:
    return (random.choice(_NUMBERS) % (1 << 8 * width)).to_bytes(width, "little")


def _rearrange_items(items: list[Any], random: Random) -> None:
    item = items.pop(random.randrange(len(items)))
    for _ in range(random.randrange(3)):
        items.insert(random.randrange(len(items) + 1), item)


def _mutate_zip(content: bytes, random: Random) -> bytes:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = [(entry.filename, archive.read(entry)) for entry in archive.infolist()[:2000]]
        comment = archive.comment
    pickles = [index for index, (name, _) in enumerate(members) if name.endswith(".pkl")]
    index = random.choice([random.randrange(len(members)), *pickles * 3])
    name, inner = members[index]
    strategies = "inside", "name", "members", "nest", "field", "comment"
    match strategy := random.choices(strategies, (12, 2, 2, 1, 3, 20 if comment else 0))[0]:
        case "comment":
            comment = mutate_content(comment, random)
        case "inside":
            members[index] = name, mutate_content(inner, random)
        case "name":
            members[index] = random.choice(_MEMBER_NAMES), inner
        case "members":
            _rearrange_items(members, random)
        case "nest":
            members = [("inner.npz", content)]
    method = random.choices(_ZIP_METHODS, (24, 6, 1, 1, 1))[0]
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.comment = comment
        for name, inner in members:
            archive.writestr(zipfile.ZipInfo(name), inner, method, compresslevel=1)
        if strategy == "field":
            # The central directory is written on closing, from these fields.
            field = random.choice(
                ("file_size", "compress_size", "header_offset", "flag_bits", "compress_type")
            )
            value = random.choice((*_NUMBERS, 1 << random.randrange(16)))
            setattr(archive.infolist()[index], field, value)
    return packed.getvalue()


def _mutate_stream(
    decompress: Callable[[bytes], bytes],
    compress: Callable[[bytes], bytes],
    content: bytes,
    random: Random,
) -> bytes:
    return compress(mutate_content(decompress(content), random))


def _mutate_tar(content: bytes, random: Random) -> bytes:
    with tarfile.TarFile(fileobj=io.BytesIO(content)) as archive:
        members = [(entry, content[entry.offset_data :][: entry.size]) for entry in archive]
    index = random.randrange(len(members))
    entry, data = members[index]
    match random.choices(("inside", "name", "members", "type", "size"), (8, 2, 2, 2, 2))[0]:
        case "inside":
            members[index] = entry, (data := mutate_content(data, random))
            entry.size = len(data)
        case "name":
            entry.name = random.choice(_MEMBER_NAMES)
        case "members":
            _rearrange_items(members, random)
        case "type":
            entry.type = bytes([random.choice(b"01234567LKSxg")])
        case _:
            entry.size = random.choice(_NUMBERS)
    # tarfile's own writer rejects a header that contradicts its data.
    return b"".join(
        entry.tobuf(tarfile.GNU_FORMAT) + data + bytes(-len(data) % tarfile.BLOCKSIZE)
        for entry, data in members
    ) + bytes(2 * tarfile.BLOCKSIZE)


def _mutate_npy(content: bytes, random: Random) -> bytes:
    end = 10 + int.from_bytes(content[8:10], "little")
    header, data = ast.literal_eval(content[10:end].decode()), content[end:]
    if header["descr"] == "|O" and random.random() < 0.9:
        return content[:end] + mutate_content(data, random)
    shape = list(header["shape"]) or [1]
    axis = random.randrange(len(shape))
    strategies = "values", "length", "axes", "dtype", "order", "any"
    match random.choices(strategies, (5, 3, 2, 3, 1, 1))[0]:
        case "values":
            return content[:end] + _mutate_values(
                np.frombuffer(data, header["descr"]), shape, random
            )
        case "length":
            length = shape[axis]
            shape[axis] = random.choice((0, 1, length - 1, length + 1, 2 * length, *_NUMBERS[7:]))
            if shape[axis] > _MAX_ARRAY_BYTES and random.random() < 0.5:
                shape[random.randrange(len(shape))] = 0
        case "axes":
            merged = [*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]]
            shuffled = random.sample(shape, len(shape))
            shape = random.choice(([], shape[1:], [1, *shape], [1] * 70, merged, shuffled))
        case "dtype":
            old, header["descr"] = header["descr"], random.choice(_DTYPES)
            if header["descr"] in _DTYPES[:10]:
                data = np.frombuffer(data, old).astype(header["descr"]).tobytes()
        case "order":
            header["fortran_order"] = not header["fortran_order"]
        case _:
            header[random.choice([*header, "more"])] = random.choice(_VALUES)
            shape[axis] = random.choice((shape[axis], True))
    header["shape"] = tuple(shape)
    # Resize the data to match the header, so that the file passes the size check.
    with suppress(TypeError, ValueError, IndexError):
        size = math.prod(shape) * np.lib.format.descr_to_dtype(header["descr"]).itemsize
        if size <= _MAX_ARRAY_BYTES:
            data = np.resize(np.frombuffer(data, np.uint8), size).tobytes()
    text = repr(header).encode() + b"\n"
    return content[:8] + struct.pack("<H", len(text)) + text + data


def _mutate_values(flat: np.ndarray[Any, Any], shape: list[int], random: Random) -> bytes:
    array = flat.reshape(shape).copy()
    part = tuple(random.choice((slice(None), random.randrange(length))) for length in shape)
    if array.dtype.kind != "f":
        array[part] = random.choice((array.flat[0], *_TEXTS))
    elif random.random() < 0.5:
        array[part] = random.choice(_FLOATS)
    else:
        array[random.choice((part, ...))] *= random.choice((-1, *_FLOATS))
    return array.tobytes()


def _mutate_pickle(content: bytes, random: Random) -> bytes:
    """Change one instruction. Before 1.6, torch wrote several pickles and then raw data."""
    stream, instructions, values = io.BytesIO(content), [], []
    while content[stream.tell() :][:1] == b"\x80":
        for opcode, value, start in pickletools.genops(stream):
            # Frames are optional, and their lengths would have to be recomputed.
            if opcode.name != "FRAME":
                instructions.append(content[start : stream.tell()])
                values.append(value if "PUT" not in opcode.name else None)
    index = random.randrange(1, len(instructions))
    match random.choice(("value", "value", "value", "replace", "insert", "move")):
        case "value":
            index = random.choice([i for i, value in enumerate(values) if i and value is not None])
            old = values[index]
            same_type_values = _NUMBERS if isinstance(old, int) else _TEXTS
            new = (
                mutate_content(old, random)
                if isinstance(old, bytes)
                else random.choice(same_type_values)
            )
            new = new if random.random() < 0.8 else random.choice(_VALUES)
            instructions[index] = pickletools.optimize(pickle.dumps(new, 3))[2:-1]
        case "replace":
            instructions[index] = random.choice(_OPCODES)
        case "insert":
            instructions.insert(index, random.choice(_OPCODES))
        case _:
            _rearrange_items(instructions, random)
    return b"".join(instructions) + stream.read()


def _mutate_safetensors(content: bytes, random: Random) -> bytes:
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    if random.random() < 0.3:
        kinds = "F64", "BF16", "I32", "U32", "BOOL", "C64", "F8_E4M3", "F8_E8M0", "F4"
        header[random.choice(list(header))]["dtype"] = random.choice(kinds)
    else:
        header = _mutate_tree(header, random)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + content[end:]


def _mutate_tree(value: Any, random: Random) -> Any:
    if not isinstance(value, dict | list) or not value or random.random() < 0.1:
        return random.choice(_VALUES)
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value, dict) and random.random() < 0.2:
        value[random.choice(_TEXTS)] = value.pop(key)
    else:
        value[key] = _mutate_tree(value[key], random)
    return value


def _mutate_json(content: bytes, random: Random) -> bytes:
    return json.dumps(_mutate_tree(json.loads(content), random)).encode()


def _mutate_onnx(content: bytes, random: Random) -> bytes:
    import onnx

    from motionboard.models.inference.onnx_files import walk_messages

    model = onnx.ModelProto.FromString(content)
    part = random.choice(list(walk_messages(model)))
    field, value = random.choice(part.ListFields())
    new = random.choice(_NUMBERS if random.random() < 0.5 else _TEXTS)
    if random.random() < 0.2:
        part.ClearField(field.name)
    elif isinstance(value, int | str):
        setattr(part, field.name, random.choice(_NUMBERS if isinstance(value, int) else _TEXTS))
    else:
        value.append(value[0] if field.message_type else new)
    return bytes(model.SerializeToString())


def _mutate_lines(content: bytes, random: Random) -> bytes:
    """Move a line of a TOML file or form, or replace one word or value in it."""
    lines = content.splitlines(keepends=True)
    if random.random() < 0.3:
        _rearrange_items(lines, random)
        return b"".join(lines)
    index = random.choice([i for i, line in enumerate(lines) if line.isascii() and line.strip()])
    words = list(re.finditer(rb'"[^"]*"|\[[^][]*\]|[\w.-]+', lines[index]))
    start, end = random.choice(words).span()
    other = random.choice(re.findall(rb'"[\w ]*"', content))
    edge_values = (
        b"\xff",
        b"nan",
        b"inf",
        b"1e-300",
        b"2020-01-01",
        b"[" * 5000,
        b"a*=b'c'%ff",
        b"a*0=b",
    )
    value = json.dumps(random.choice(_VALUES), ensure_ascii=False).encode()
    new = random.choice((value, value, value.strip(b'"'), other, random.choice(edge_values)))
    lines[index] = lines[index][:start] + new + lines[index][end:]
    return b"".join(lines)


_MUTATIONS_BY_SIGNATURE: dict[bytes, Mutation] = {
    rb"PK": _mutate_zip,
    rb"\x1f\x8b": partial(_mutate_stream, gzip.decompress, partial(gzip.compress, compresslevel=1)),
    rb"BZh": partial(_mutate_stream, bz2.decompress, partial(bz2.compress, compresslevel=1)),
    rb"\xfd7zXZ": partial(_mutate_stream, lzma.decompress, partial(lzma.compress, preset=0)),
    rb"\x28\xb5\x2f\xfd": partial(_mutate_stream, zstd.decompress, zstd.compress),
    rb".{257}ustar": _mutate_tar,
    rb"\x93NUMPY": _mutate_npy,
    rb"\x80[\x02-\x05]": _mutate_pickle,
    rb".{4}\0{4}\{": _mutate_safetensors,
    rb"\x08": _mutate_onnx,
    rb"[{[]\s*[\"{[]": _mutate_json,
    rb"[ -~]{3}": _mutate_lines,
}
