"""What a file's name says: its format, its split, and its place in order."""

import os
import re

TEXT_FORMATS = ("csv", "tsv", "json", "jsonl")
IMAGE, AUDIO, FILES, TAR, TXT, NPY = OTHER_KINDS = ("image", "audio", "files", "tar", "txt", "npy")
"""These are data only where no table is, or where `file_format=` asks for them."""
MEDIA_KINDS = (IMAGE, AUDIO)
FILE_FORMATS = ("arrow", "parquet", *TEXT_FORMATS, *OTHER_KINDS)
METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_COMPRESSION = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4|zip)$")
_FORMATS = {
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
    ".json": "json",
}
_IMAGE_ENDINGS = """
    apng avif bmp dds dib gif icns ico j2c j2k jfif jp2 jpc jpe jpeg jpf jpg jpx mpo pbm pcx pgm png pnm ppm psd qoi ras
    sgi tga tif tiff webp xbm xpm
"""
_AUDIO_ENDINGS = (
    "aac aif aifc aiff amr au caf flac m4a mka mp2 mp3 nist oga ogg opus rf64 sph voc w64 wav weba wma wv"
)
_KINDS = {
    **dict.fromkeys(_IMAGE_ENDINGS.split(), IMAGE),
    **dict.fromkeys(_AUDIO_ENDINGS.split(), AUDIO),
    **dict.fromkeys(("tar", "tgz", "tbz2", "txz"), TAR),
    "txt": TXT,
    "npy": NPY,
}
_JUNK = ("Thumbs.db", "ehthumbs.db", "desktop.ini", "Desktop.ini", "Icon\r")
_PASSED_FOLDERS = (
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "lost+found",
    "System Volume Information",
)
_README = re.compile(r"(readme|licen[cs]e|copying)(\.(md|txt|rst|html))?", re.IGNORECASE)
_STRAY = re.compile(
    r"(readme|licen[cs]e|notes?|requirements|classes|labels|logo|cover|folder|banner|albumart\w*|thumb(nail)?)\.\w+",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(
    r"\._.*|~\$.*|.*\.crc|_(manifest\.json|mapper|reads|delta_log|change_data|temporary|spark_metadata|_MACOSX|_pycache__)"
    r"|dataset_(infos?|dict)\.json|state\.json"
)
_DOCUMENT = re.compile(
    r"(readme|licen[cs]e)\b.*|.*\.(md|py|sh|ipynb|ya?ml|toml|log|pdf|png|jpe?g)", re.IGNORECASE
)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_GENERIC_STEMS = ("data", "part", "shard", "chunk", "file")


def format_by_name(path: str) -> str | None:
    return _FORMATS.get(os.path.splitext(without_compression(_without_query(path).lower()))[1])


def _without_query(path: str) -> str:
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def without_compression(name: str) -> str:
    return _COMPRESSION.sub("", name)


def kind_by_name(path: str) -> str | None:
    """Of a file that is no table."""
    stem, dot, ending = _without_query(path).rpartition(".")
    if kind := dot and _KINDS.get(ending.lower()):
        return kind
    inner = (
        _COMPRESSION.fullmatch(f".{ending.lower()}")
        and "." in stem
        and _KINDS.get(stem.rpartition(".")[2].lower())
    )
    return inner if inner in (TAR, TXT) else None


def is_bookkeeping(name: str) -> bool:
    return _BOOKKEEPING.fullmatch(name) is not None


def is_document(name: str) -> bool:
    return _DOCUMENT.fullmatch(name) is not None


def is_junk(name: str) -> bool:
    """What systems leave among files. A name that starts with '_' is none: cameras write such."""
    return name.startswith((".", "~$")) or name in _JUNK


def is_passed_folder(name: str) -> bool:
    return name.startswith(".") or name in _PASSED_FOLDERS


def is_readme(name: str) -> bool:
    return _README.fullmatch(name) is not None


def is_stray(path: str) -> bool:
    """Whether, beside files of another kind, its name shows that it is no data."""
    return _STRAY.fullmatch(os.path.basename(path)) is not None


def is_split_name(name: str) -> bool:
    return name.lower() in _SPLITS


def usual_split_name(name: str) -> str:
    return _SPLITS.get(name.lower(), name)


def split_by_name(path: str) -> str | None:
    name = os.path.basename(path)
    if (shard := _HUB_SHARD.match(name)) and shard[1] not in _GENERIC_STEMS:
        return shard[1]
    found = {_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def natural_order(path: str) -> tuple[list[int | str], str]:
    """`part-2` before `part-10`."""
    pieces = re.split(r"([0-9]+)", path)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path
