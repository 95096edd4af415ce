"""Datasets on the Hugging Face Hub, at one commit each. Files come whole, into the Hub's own cache."""

import contextlib
import errno
import functools
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import IO, Any
from urllib.parse import unquote

from ..errors import MapperError
from ..extras import needed
from .errors import StorageError, reading
from .interface import Location
from .object_path import ObjectPath, ObjectStat, no_such_object
from .store import ObjectStore, key_of

_ADDRESS = re.compile(r"datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/\w+|[^/]+))?(/.*)?")
_FOLDER = ObjectStat(0, 0, True)


class HubError(StorageError):
    advice = "Check the name, HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE"


def _library() -> Any:
    return needed("huggingface_hub", "hf://", has="resolve_revision")


@contextlib.contextmanager
def _requesting(address: str) -> Iterator[Any]:
    hub = _library()
    try:
        yield hub
    except Exception as error:
        is_offline = hub.is_offline_mode() and not hasattr(error, "response")
        reason = "it is not in the Hub's cache, and offline mode is on" if is_offline else str(error)
        # A signed address, or a server that quotes the request, would give a secret away.
        reason = re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", " ".join(reason.split()).rstrip("."))
        if token := hub.get_token():
            reason = reason.replace(token, "...")
        raise HubError(errno.EIO, reason, address) from None


def _split(key: str) -> tuple[str, str, str] | None:
    """The repository, the commit and the path within."""
    found = _ADDRESS.fullmatch(key)
    return (found[1], found[2], (found[3] or "").lstrip("/")) if found and found[2] else None


@functools.lru_cache(maxsize=8)
def _tree(repository: str, commit: str) -> dict[str, dict[str, ObjectStat]]:
    """The entries of each folder."""
    with _requesting(f"hf://datasets/{repository}@{commit}") as hub:
        place = {"repo_id": repository, "repo_type": "dataset", "revision": commit}
        try:
            files = hub.get_cached_repo_tree(**place)
        except hub.errors.CachedRepoTreeNotFoundError:
            hub.snapshot_download(
                **place, allow_patterns=[]
            )  # This stores the listing, for offline mode too.
            files = hub.get_cached_repo_tree(**place)
    folders: dict[str, dict[str, ObjectStat]] = {"": {}}
    for file in files:
        path, stat = file.path, ObjectStat(file.size, 0, False, file.blob_id)
        while path:
            path, name = posixpath.split(path)
            folders.setdefault(path, {})[name], stat = stat, _FOLDER
    return folders


class Hub(ObjectStore):
    can_write = can_peek = False

    def parse(self, key: str, refusal: type[MapperError]) -> ObjectPath:
        if not (found := _ADDRESS.fullmatch(key.rstrip("/"))):
            raise refusal(
                "an address on the Hub must read hf://datasets/org/name, then @revision and /path if wanted."
            )
        with reading(), _requesting(f"hf://datasets/{found[1]}") as hub:
            revision = found[2] and unquote(found[2]).replace("~parquet", "refs/convert/parquet")
            commit = hub.resolve_revision(found[1], repo_type="dataset", revision=revision).resolved
        return super().parse(f"datasets/{found[1]}@{commit}{found[3] or ''}", refusal)

    def find(self, key: str) -> ObjectStat | None:
        if not (place := _split(key)):
            return None
        folders, (folder, name) = _tree(*place[:2]), posixpath.split(place[2])
        return folders.get(folder, {}).get(name) if name else _FOLDER

    def entries(self, key: str, *, recursive: bool) -> list[tuple[str, ObjectStat]]:
        place = _split(key)
        own = _tree(*place[:2]).get(place[2], {}) if place else {}
        found = [(f"{key}/{name}", stat) for name, stat in own.items()]
        folders = [inner for inner, stat in found if stat.is_folder and recursive]
        return found + [one for inner in folders for one in self.entries(inner, recursive=True)]

    def has_version(self, path: str, version: str) -> bool:
        return True  # A commit never changes.

    def open(self, path: Location, after_fetch: Callable[[], None] | None = None) -> IO[bytes]:
        if not (place := _split(key_of(path))):
            raise no_such_object(path)
        repository, commit, name = place
        with _requesting(str(path)) as hub:
            download = hub.hf_hub_download(repository, name, repo_type="dataset", revision=commit)
        return open(download, "rb")
