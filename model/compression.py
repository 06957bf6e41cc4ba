"""zstd, with every size checked before any memory is spent on it."""

import sys

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LEVEL = 1
"""On readings, logs and JSON, higher levels are slower and gain 3% at most."""
_WINDOW = {zstd.DecompressionParameter.window_log_max.value: 23}
_STREAM_WINDOW = {zstd.DecompressionParameter.window_log_max.value: 14}
_STREAM = {
    zstd.CompressionParameter.window_log.value: 14,
    zstd.CompressionParameter.hash_log.value: 11,
    zstd.CompressionParameter.chain_log.value: 11,
}


class Stream:
    """One context for each direction of a connection, so that a message is told as a change from
    those before it. It is small, since a hub has one for each peer."""

    def __init__(self) -> None:
        self._compressor = zstd.ZstdCompressor(options=_STREAM)
        self._decompressor = zstd.ZstdDecompressor(options=_STREAM_WINDOW)

    def compress(self, data: bytes | memoryview) -> bytes:
        return self._compressor.compress(data, zstd.ZstdCompressor.FLUSH_BLOCK)

    def decompress(self, block: bytes, most: int) -> bytes:
        """Raises `ValueError`, after which the stream is of no use."""
        try:
            data = self._decompressor.decompress(block, most + 1)
        except (zstd.ZstdError, EOFError) as error:
            raise ValueError(str(error)) from None
        if len(data) > most:
            raise ValueError(f"it holds more than {most:,} bytes")
        return data


def compress(data: bytes) -> bytes:
    return zstd.compress(data, _LEVEL)


def stated_size(frame: bytes) -> int:
    """Of a frame that has been decompressed."""
    return zstd.get_frame_info(frame).decompressed_size or 0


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
