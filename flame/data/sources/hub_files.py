"""One file of a hub dataset at a commit: where its bytes are, and its copy in the hub's cache."""

import re
from typing import NamedTuple
from urllib.parse import unquote

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

_RESOLVED = re.compile(r"/datasets/(.+?)/resolve/([0-9a-f]{40})/([^?]+)")


class HubFile(NamedTuple):
    repo: str
    commit: str
    name: str

    @property
    def url(self) -> str:
        return hub.hf_hub_url(self.repo, self.name, repo_type="dataset", revision=self.commit)

    def cached(self) -> str | None:
        where = {"repo_type": "dataset", "revision": self.commit}
        path = hub.try_to_load_from_cache(self.repo, self.name, **where)
        return path if isinstance(path, str) else None

    def download(self) -> None:
        hub.hf_hub_download(self.repo, self.name, repo_type="dataset", revision=self.commit)


def hub_file(url: str) -> HubFile | None:
    match = _is_on_hub(url) and _RESOLVED.fullmatch(url.removeprefix(constants.ENDPOINT))
    return HubFile(match[1], match[2], unquote(match[3])) if match else None


def hub_headers(url: str) -> dict[str, str]:
    """The token is looked up for each request, since a browser login's is refreshed in a run."""
    return build_hf_headers(library_name="flame") if _is_on_hub(url) else {}


def signed_url(url: str) -> str:
    """Asked for with no range, so that it serves any. By default the hub would offer Xet."""
    metadata = hub.get_hf_file_metadata(
        url, timeout=60, library_name="flame", headers={"Accept": "*/*"}
    )
    return metadata.location


def is_offline() -> bool:
    return bool(constants.HF_HUB_OFFLINE)


def _is_on_hub(url: str) -> bool:
    return url.startswith(f"{constants.ENDPOINT}/")
