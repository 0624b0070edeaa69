"""The only caller of huggingface_hub. Each of its failures leaves here as a ModelError."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvrelay_worker.errors import ModelError


class NoAnswerError(ModelError):
    """The hub was not asked, could not be reached, or failed."""


class GoneError(ModelError):
    """The hub no longer has a commit, or a file that was listed in it."""


@dataclass(frozen=True)
class Listing:
    """A repository at one commit. All its files come from that commit, even if a push lands meanwhile."""

    repo: str
    commit: str
    filenames: tuple[str, ...]


def is_commit(text: object) -> bool:
    return isinstance(text, str) and re.fullmatch("[0-9a-f]{40}", text) is not None


def list_files(repo: str, revision: str) -> Listing:
    """Asks the hub for the commit that a revision stands for now, and for its files."""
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


def cached_listings(repo: str, revision: str) -> list[Listing]:
    """The commits in the Hugging Face cache that may stand for a revision, best first, with the files that are there.

    A download by commit records no branch, so one that no branch or tag names is taken to have been on main.
    """
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    with suppress(OSError, ValueError):
        refs = {
            path.relative_to(folder / "refs").as_posix(): path.read_text().strip()
            for path in (folder / "refs").rglob("*")
            if path.is_file()
        }
        commits = [refs.get(revision, revision)]
        if revision == "main":
            snapshots = sorted((folder / "snapshots").iterdir(), key=lambda path: path.stat().st_mtime, reverse=True)
            commits += [snapshot.name for snapshot in snapshots if snapshot.name not in refs.values()]
        listings = [_snapshot(repo, folder / "snapshots" / commit) for commit in commits if is_commit(commit)]
        return [listing for listing in listings if listing.filenames]
    return []


def _snapshot(repo: str, folder: Path) -> Listing:
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return Listing(repo, folder.name, tuple(names))


def download(listing: Listing, filename: str) -> Path:
    """Returns a file's path in the Hugging Face cache, and uses the network only if it is not there yet."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(listing.repo, filename, revision=listing.commit))
    except Exception as error:
        gone = isinstance(error, errors.RevisionNotFoundError | errors.EntryNotFoundError)
        if gone and not isinstance(error, errors.LocalEntryNotFoundError):
            raise GoneError(f"{listing.repo} no longer has {filename} at commit {listing.commit}") from error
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
    if status is not None and (status == 429 or status >= 500):
        return NoAnswerError(f"{endpoint} answered HTTP {status} for {repo}: try again later")
    if status is not None:
        return ModelError(f"{endpoint} answered HTTP {status} for {repo}: check the name and HF_TOKEN")
    if constants.HF_HUB_OFFLINE:
        return NoAnswerError(f"{repo} is not cached and HF_HUB_OFFLINE is set: unset it, or pass a local file")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return ModelError(f"cannot store {repo} ({detail}): set HF_HOME to a writable folder with room")
    return NoAnswerError(f"cannot download {repo} from {endpoint} ({detail}): check the network, or pass a local file")
