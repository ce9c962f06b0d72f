"""Reading MATLAB 5 files, whose structure is validated first because scipy crashes the process on a corrupt one."""

import math
import struct
import warnings
import zlib
from io import BytesIO
from typing import Any

MAX_BYTES = 256 << 20
# These are the codes of element types and array classes in version 5 of the MAT-file format.
_ELEMENT_TYPES, _ARRAY_TYPE, _COMPRESSED_TYPE = {*range(1, 8), 9, *range(12, 19)}, 14, 15
_CHAR_CLASS, _SPARSE_CLASS, _LAST_NUMERIC_CLASS = 4, 5, 15


def load_variables(content: bytes, names: list[str], simplify_cells: bool = False) -> dict[str, Any]:
    """Return those of the variables `names` that the file `content` has. A corrupt file raises ValueError."""
    from scipy.io import loadmat

    try:
        _check_elements(memoryview(content)[128:], "<" if content[126:128] == b"IM" else ">")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return dict(loadmat(BytesIO(content), variable_names=names, simplify_cells=simplify_cells))
    except Exception as error:  # scipy raises many exception types for a corrupt file
        raise ValueError(str(error)) from None


def _check_elements(data: memoryview, byte_order: str, is_nested: bool = False) -> list[int]:
    """Validate the elements in `data` and return their types."""
    element_types = []
    while len(data):
        element_type, size = struct.unpack_from(f"{byte_order}II", data)
        if element_type >> 16:  # a small element is stored inside its tag
            element_type, size = element_type & 0xFFFF, 0
        is_compressed = element_type == _COMPRESSED_TYPE
        if element_type not in _ELEMENT_TYPES or size > len(data) - 8 or (is_nested and is_compressed):
            raise ValueError("it is truncated or has an unknown element")
        body, data = data[8 : 8 + size], data[8 + size + (0 if is_compressed else -size % 8) :]
        if is_compressed:
            decompressor = zlib.decompressobj()
            _check_elements(memoryview(decompressor.decompress(body, MAX_BYTES)), byte_order, is_nested=True)
            if not decompressor.eof:
                raise ValueError("a variable is truncated")
        elif element_type == _ARRAY_TYPE and size:
            _check_array(body, byte_order)
        element_types.append(element_type)
    return element_types


def _check_array(body: memoryview, byte_order: str) -> None:
    element_types = _check_elements(body, byte_order, is_nested=True)
    flags, _, _, shape_bytes = struct.unpack_from(f"{byte_order}4I", body, 8)
    array_class, is_complex = flags & 0xFF, bool(flags & 0x800)
    # scipy allocates cells, structs and text from their stated shape, before it reads their contents.
    shape_format = f"{byte_order}{shape_bytes // 4}I"
    if array_class <= _CHAR_CLASS and math.prod(struct.unpack_from(shape_format, body, 24)) > len(body):
        raise ValueError("an array's shape exceeds its data")
    is_incomplete = len(element_types) < (6 if array_class == _SPARSE_CLASS else 4) + is_complex
    if _CHAR_CLASS <= array_class <= _LAST_NUMERIC_CLASS and (_ARRAY_TYPE in element_types or is_incomplete):
        raise ValueError("an array's values are missing")
