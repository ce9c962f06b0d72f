"""A fast PNG codec for gaze maps, built on ISA-L's deflate. It skips filtering in a map's all-zero regions."""

import struct
import zlib
from functools import lru_cache

import cv2
import numpy as np
from isal import isal_zlib

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_ZLIB_HEADER, _FINAL_BLOCK = b"\x78\x01", b"\x03\x00"
_FILTER_SUB, _FILTER_UP = 1, 2
_IHDR = struct.Struct(">IIBBBBB")
_CHANNEL_COUNTS = {0: 1, 2: 3}
"""The channel count of each supported PNG color type: grayscale (0) and RGB (2)."""
_MAX_PIXELS = (1 << 31) // 256
"""The sum of this many uint8 pixels fits in an int32."""
_ADLER_MODULUS = 65521


class GrayPngEncoder:
    """Encodes uint8 grayscale images of one size, reusing its scanline buffer."""

    def __init__(self, height: int, width: int) -> None:
        self._header = _SIGNATURE + _pack_chunk(b"IHDR", _IHDR.pack(width, height, 8, 0, 0, 0, 0))
        self._scanlines = np.full((height, 1 + width), _FILTER_UP, np.uint8)

    def encode(self, image: np.ndarray, rows: slice = slice(None)) -> bytes:
        """Return `image` as a PNG file. Only `rows` are read; all other rows are written as black at no cost."""
        height, stride = self._scanlines.shape
        top, bottom, _ = rows.indices(height)
        pixels, scanlines = image[rows], self._scanlines[rows]
        scanlines[:1, 1:] = pixels[:1]
        np.subtract(pixels[1:], pixels[:-1], out=scanlines[1:, 1:])
        body, bytes_above, bytes_below = scanlines.ravel().data, top * stride, (height - bottom) * stride
        checksum = _extend_adler32(isal_zlib.adler32(body, _extend_adler32(1, bytes_above)), bytes_below)
        blocks = _compress_zeros(bytes_above), _compress_block(body), _compress_zeros(bytes_below), _FINAL_BLOCK
        stream = b"".join([_ZLIB_HEADER, *blocks, struct.pack(">I", checksum)])
        return self._header + _pack_chunk(b"IDAT", stream) + _pack_chunk(b"IEND", b"")


def decode_grayscale(data: bytes) -> np.ndarray | None:
    """Decode an image file of any format as grayscale (height, width) at its own bit depth, or return None.

    A sparse 8-bit PNG file, such as a gaze map, is decoded several times faster than by libpng.
    """
    try:
        image = _decode_sparse_png(data) if data.startswith(_SIGNATURE) else None
    except (struct.error, ValueError, isal_zlib.error):  # type: ignore[misc]  # isal's stubs declare it as an instance
        image = None
    if image is None and data:
        return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE | cv2.IMREAD_ANYDEPTH)
    return image


def _decode_sparse_png(data: bytes) -> np.ndarray | None:
    """Reverse the filters only in the bounding box of the nonzero bytes. Return None if a full decode is needed.

    Every PNG filter predicts zero from zeros, so all pixels above and to the left of the box are black. So are those
    below and to the right of it if its last row and column, which contain only zero bytes, decode to black.
    """
    width, height, bit_depth, color_type, *methods = _IHDR.unpack_from(data, 16)
    if bit_depth != 8 or color_type not in _CHANNEL_COUNTS or any(methods) or not 0 < width * height <= _MAX_PIXELS:
        return None
    stride = 1 + width * _CHANNEL_COUNTS[color_type]
    # The chunk CRCs are verified instead of the zlib checksum, which would cover over 30 times as many bytes.
    inflated = isal_zlib.decompressobj(-15).decompress(_read_idat_chunks(data)[2:], height * stride + 1)
    scanlines = np.frombuffer(inflated, np.uint8).reshape(height, stride)
    filtered, image = scanlines[:, 1:].reshape(height, width, -1), np.zeros((height, width), np.uint8)
    if not len(nonzero_rows := np.flatnonzero(scanlines[:, 1:].max(axis=1))):
        return image
    rows = slice(nonzero_rows[0], nonzero_rows[-1] + 2)
    nonzero_columns = np.flatnonzero(scanlines[rows, 1:].max(axis=0)) // _CHANNEL_COUNTS[color_type]
    columns = slice(nonzero_columns[0], nonzero_columns[-1] + 2)
    crop = _reverse_filters(filtered[rows, columns], scanlines[rows, 0], color_type)
    if crop is None or (rows.stop < height and crop[-1].any()) or (columns.stop < width and crop[:, -1].any()):
        return None
    image[rows, columns] = crop if crop.ndim == 2 else cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY)
    return image


def _reverse_filters(filtered: np.ndarray, filter_types: np.ndarray, color_type: int) -> np.ndarray | None:
    """Reverse OpenCV's Sub filter or this module's Up filter by cumulative sums, and any others through libpng."""
    if (filter_types == _FILTER_SUB).all():
        sums = cv2.integral(filtered)[:, 1:].astype(np.uint8)
        return sums[1:] - sums[:-1]
    if (filter_types == _FILTER_UP).all():
        sums = cv2.integral(filtered)[1:].astype(np.uint8)
        return sums[:, 1:] - sums[:, :-1]
    scanlines = np.column_stack([filter_types, filtered.reshape(len(filtered), -1)])
    header = _IHDR.pack(filtered.shape[1], len(filtered), 8, color_type, 0, 0, 0)
    chunks = map(_pack_chunk, (b"IHDR", b"IDAT", b"IEND"), (header, zlib.compress(scanlines.data, 0), b""))
    image = cv2.imdecode(np.frombuffer(b"".join([_SIGNATURE, *chunks]), np.uint8), cv2.IMREAD_UNCHANGED)
    return image if image is None or image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def _read_idat_chunks(data: bytes) -> bytes:
    payloads, offset, chunk_type = [], len(_SIGNATURE), b""
    while chunk_type != b"IEND":
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        if chunk_type == b"IDAT":
            payloads.append(data[offset + 8 : offset + 8 + length])
            if not data.startswith(_pack_chunk(chunk_type, payloads[-1]), offset):
                raise ValueError(f"The IDAT chunk at byte {offset} has an invalid CRC.")
        offset += length + 12
    return b"".join(payloads)


def _compress_block(data: bytes | memoryview) -> bytes:
    """Return byte-aligned deflate blocks without back references to earlier data, so they can be concatenated."""
    compressor = isal_zlib.compressobj(1, wbits=-15)
    return compressor.compress(data) + compressor.flush(isal_zlib.Z_FULL_FLUSH)


@lru_cache(maxsize=4096)
def _compress_zeros(byte_count: int) -> bytes:
    return _compress_block(bytes(byte_count))


def _extend_adler32(checksum: int, zero_count: int) -> int:
    """Return the Adler-32 `checksum` updated with `zero_count` zero bytes."""
    high, low = divmod(checksum, 1 << 16)
    return (high + zero_count * low) % _ADLER_MODULUS << 16 | low


def _pack_chunk(chunk_type: bytes, payload: bytes) -> bytes:
    checksum = isal_zlib.crc32(payload, isal_zlib.crc32(chunk_type))
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", checksum)
