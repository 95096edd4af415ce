"""Audio files to samples and back. Samples are float32, with a row for each channel."""

import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..extras import needed

Samples = NDArray[np.float32]

MAX_SAMPLES = 1 << 29
"""Over all channels: 2 GB, or three hours of one channel at 48 kHz."""
_UNKNOWN_FRAMES = 2**63 - 1
_UNKNOWN_FORMATS = (1, 4, 18)
"""libsndfile's codes for a format, or an encoding within one, that it lacks."""
_STREAMED_BYTES = 0x7FFF0000
"""Writers that cannot seek back declare this much data or more."""
_CHUNK_SIZES = re.compile(r"(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)")
_CUT_OGG = "Junk after the last page"
_MP3_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
_FIRST_FRAME_BYTES = 64
_MP3_TRAILER_BYTES = 512


def decode(data: bytes, max_seconds: float | None = None) -> tuple[Samples, int]:
    """Raises `ValueError` for a file that is damaged, cut short or too long. `max_seconds` takes just the start."""
    soundfile = needed("soundfile", "an audio column")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if file.frames != _UNKNOWN_FRAMES and (file.format != "MP3" or _states_its_length(data)):
                return _read(file, max_seconds), file.samplerate
    except soundfile.LibsndfileError as error:
        if error.code not in _UNKNOWN_FORMATS:
            raise ValueError(error.error_string.rstrip(".")) from None
    return _decode_with_ffmpeg(data, max_seconds)


def _check_length(samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise ValueError(f"it has more than the limit of {MAX_SAMPLES:,} samples. Cut it into shorter files")


def _read(file: Any, max_seconds: float | None) -> Samples:
    frames = file.frames if max_seconds is None else min(file.frames, int(max_seconds * file.samplerate))
    _check_length(frames * file.channels)
    samples: Samples = file.read(frames, "float32", always_2d=True)
    # libsndfile gives what there is of such a file, and says so only in its log.
    sizes = ((int(stated), int(found)) for stated, found in _CHUNK_SIZES.findall(file.extra_info))
    is_cut = any(found + 1 < stated < _STREAMED_BYTES for stated, found in sizes)
    if len(samples) < frames or is_cut or (_CUT_OGG in file.extra_info and "lacks an end" in file.extra_info):
        raise ValueError("the file is cut short")
    return samples.T


def _states_its_length(mp3: bytes) -> bool:
    """libsndfile stops at the length that it expects. Without a header, or for joined files, that is too early."""
    start = 10 + sum(byte << 7 * place for place, byte in enumerate(mp3[9:5:-1])) if mp3[:3] == b"ID3" else 0
    header = _MP3_HEADER.search(mp3, start, start + _FIRST_FRAME_BYTES)
    return header is not None and len(mp3) - start <= int.from_bytes(header[1], "big") + _MP3_TRAILER_BYTES


def _decode_with_ffmpeg(data: bytes, max_seconds: float | None) -> tuple[Samples, int]:
    try:
        av = needed("av", "it is no audio, or of a kind that")
    except ImportError as error:
        raise ValueError(str(error)) from None  # The row's fault, since the file may well be junk.
    pieces, count, rate = [], 0, 0
    try:
        # A playlist would otherwise have FFmpeg open the files and addresses that it names.
        with av.open(io.BytesIO(data), options={"protocol_whitelist": "none"}) as container:
            if not container.streams.audio:
                raise ValueError("it holds no audio")
            converter = av.AudioResampler("fltp")
            for frame in _frames(container, av):
                for converted in converter.resample(frame):
                    pieces.append(converted.to_ndarray())
                    count, rate = count + pieces[-1].size, converted.sample_rate
                _check_length(count)
                if max_seconds and pieces and count > max_seconds * rate * len(pieces[0]):
                    break
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged, or is no audio ({error.strerror})") from None
    if not pieces:
        raise ValueError("it holds no audio")
    return np.concatenate(pieces, axis=1), rate


def _frames(container: Any, av: Any) -> Any:
    for packet in container.demux(audio=0):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if b"ID3" not in (head := bytes(packet))[:131] and not head.startswith((b"TAG", b"APETAGEX")):
                raise  # Only the tags between joined MP3 files are no damage.


def resampled(samples: Samples, rate: int, wanted: int) -> Samples:
    """Takes one channel as a flat array too."""
    result: Samples = (
        needed("soxr", "a sampling_rate other than the file's").resample(samples.T, rate, wanted).T
    )
    return result


def encode(samples: Samples, rate: int, format: str = "WAV", subtype: str | None = "FLOAT") -> bytes:
    """By default without loss."""
    soundfile, buffer = needed("soundfile", "an audio column"), io.BytesIO()
    soundfile.write(buffer, samples.T, rate, subtype, format=format)
    data = buffer.getvalue()
    # libsndfile notes the time in this chunk, and the same samples must give the same bytes.
    peak = data.find(b"PEAK", 0, 128) if subtype == "FLOAT" else -1
    return data if peak < 0 else data[: peak + 12] + bytes(4) + data[peak + 16 :]
