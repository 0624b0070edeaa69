"""The only caller of huggingface_hub. Each of its failures leaves here as a ModelError."""

import re
from dataclasses import dataclass
from pathlib import Path

from kvrelay_worker.errors import ModelError


@dataclass(frozen=True)
class Listing:
    """A repository at one commit. All its files come from that commit, even if a push lands meanwhile."""

    repo: str
    commit: str
    filenames: tuple[str, ...]


def is_commit(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch("[0-9a-f]{40}", text) is not None


def list_files(repo: str, revision: str) -> Listing:
    from huggingface_hub import HfApi, constants

    try:
        info = HfApi().model_info(
            repo, revision=None if revision == "main" else revision, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
    # The HTTP library under the client, and so its errors' base class, differs from version to version.
    except Exception as error:
        raise _explain(repo, error) from error
    if not is_commit(info.sha):
        raise ModelError(f"{constants.ENDPOINT} names no commit for {repo}: check HF_ENDPOINT")
    return Listing(repo, str(info.sha), tuple(file.rfilename for file in info.siblings or ()))


def download(listing: Listing, filename: str) -> Path:
    """Uses no network if the file is in the Hugging Face cache."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(listing.repo, filename, revision=listing.commit))
    except Exception as error:
        raise _explain(listing.repo, error) from error


def _explain(repo: str, error: BaseException) -> ModelError:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    endpoint = constants.ENDPOINT
    status = getattr(getattr(error, "response", None), "status_code", None)
    detail = " ".join(str(error).split())[:200] or type(error).__name__
    if isinstance(error, errors.HFValidationError):
        return ModelError(f"{repo} is not a valid repository name: write hf:org/repo")
    if isinstance(error, errors.GatedRepoError):
        return ModelError(f"{repo} is gated: accept its terms at {endpoint}/{repo}, then set HF_TOKEN")
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repo} has no such revision: after @, write a branch, a tag or a commit that it has")
    if isinstance(error, errors.RepositoryNotFoundError):
        return ModelError(f"{repo} was not found on {endpoint}: check the name, or set HF_TOKEN if it is private")
    if status is not None:
        fix = "try again later" if status == 429 or status >= 500 else "check the name and HF_TOKEN"
        return ModelError(f"{endpoint} answered HTTP {status} for {repo}: {fix}")
    if constants.HF_HUB_OFFLINE:
        return ModelError(f"{repo} is not cached and HF_HUB_OFFLINE is set: unset it, or pass a local file")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return ModelError(f"cannot store {repo} ({detail}): set HF_HOME to a writable folder with room")
    return ModelError(f"cannot download {repo} from {endpoint} ({detail}): check the network, or pass a local file")
