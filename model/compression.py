"""zstd, with every size checked before any memory is spent on it."""

import sys

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LEVEL = 3
_WINDOW = {zstd.DecompressionParameter.window_log_max.value: 23}


def compress(data: bytes) -> bytes:
    return zstd.compress(data, _LEVEL)


def decompress(frame: bytes, most: int) -> bytes:
    """Raises `ValueError` unless this is one frame that holds what it says, and at most `most`."""
    try:
        size = zstd.get_frame_info(frame).decompressed_size
        if size is None or size > most:
            raise ValueError(f"it does not say that it holds at most {most:,} bytes")
        decompressor = zstd.ZstdDecompressor(options=_WINDOW)
        data = decompressor.decompress(frame, size + 1)
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from None
    if len(data) != size or not decompressor.eof or decompressor.unused_data:
        raise ValueError("it does not hold what it says")
    return data
