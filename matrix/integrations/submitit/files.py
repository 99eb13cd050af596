"""A job's files in submitit's folder."""

import json
import os
import pickletools
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import cloudpickle
from submitit.core.utils import JobPaths

from matrix.integrations.submitit.environment import PORT

Outcome = Literal["success", "error"]
_TAG_BYTES = 16


class Receipt(NamedTuple):
    """Where the jobs of one submission have gone."""

    dir: str
    job: int
    elements: int
    ranks: int

    def save(self, of_jobs: Iterable[JobPaths]) -> None:
        for path in set(map(_receipt_path, of_jobs)):
            path.write_text(json.dumps(self._asdict()))

    @classmethod
    def load(cls, paths: JobPaths) -> "Receipt":
        job_id = str(paths.job_id)
        with suppress(FileNotFoundError):
            saved = json.loads(_receipt_path(paths).read_bytes())
            receipt = cls(*(saved[name] for name in cls._fields))
            if ("_" in job_id) == (receipt.elements > 1) and task_index(job_id) <= receipt.elements:
                return receipt
        raise ValueError(
            f"no job {job_id} was submitted to MATRIX with the folder {paths.folder}. "
            "Give the executor's folder, and the job's `job_id`."
        )


def _receipt_path(paths: JobPaths) -> Path:
    return paths.folder / f"{array_id(str(paths.job_id))}_matrix.json"


def array_id(job_id: str) -> str:
    return job_id.partition("_")[0]


def task_index(job_id: str) -> int:
    """submitit counts an array's elements from 0, and MATRIX its tasks from 1."""
    return int(job_id.partition("_")[2] or 0) + 1


def claim_ids(folder: Path, count: int) -> list[str]:
    """Ids that the folder has never had. MATRIX's own repeat, in each new cluster directory."""
    while True:
        new = str(time.time_ns() // 1000)
        ids = [new] if count == 1 else [f"{new}_{element}" for element in range(count)]
        script = JobPaths(folder, ids[0]).submission_file
        script.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            script.touch(exist_ok=False)
            return ids


def replace_pickle(path: Path, value: object, tag: bytes = b"") -> None:
    """Whenever its writer or its host dies, the file is whole: the earlier one, or the new."""
    _drafts(path).mkdir(exist_ok=True)
    # The attempt on a node that was given up for lost may still be writing its own.
    draft = _drafts(path) / os.urandom(8).hex()
    try:
        with draft.open("wb") as file:
            cloudpickle.dump(value, file)
            file.write(tag)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
        with suppress(OSError):
            _drafts(path).rmdir()


def remove_drafts(path: Path) -> None:
    """What was left by writers of `replace_pickle` that were killed."""
    shutil.rmtree(_drafts(path), ignore_errors=True)


def _drafts(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def attempt_tag() -> bytes:
    """Follows the pickle in a result's file. All the ranks of one attempt have the same."""
    # An attempt's number repeats after a restart, but each attempt with ranks gets a free port.
    attempt, port = os.environ["MATRIX_ATTEMPT"], os.environ.get(PORT, "")
    return f"{attempt}:{port}".encode().rjust(_TAG_BYTES)


def outcome(paths: JobPaths) -> Outcome | None:
    found = _peek(paths)
    return found and found[0]


def final_outcome(ranks: Iterable[JobPaths]) -> Outcome | None:
    """Results are final once every rank has one from the same attempt."""
    found = set()
    for paths in ranks:
        if (own := _peek(paths)) is None:
            return None
        found.add(own)
    outcomes, tags = map(set, zip(*found, strict=True))
    if len(tags) > 1:
        return None
    return "error" if "error" in outcomes else "success"


def _peek(paths: JobPaths) -> tuple[Outcome, bytes] | None:
    """Reads only the two ends of a rank's result, which may be large."""
    try:
        with paths.result_pickle.open("rb") as file:
            first = next(word for _, word, _ in pickletools.genops(file) if isinstance(word, str))
            file.seek(-_TAG_BYTES, os.SEEK_END)
            return "success" if first == "success" else "error", file.read()
    except FileNotFoundError:
        return None


def refresh(folder: Path) -> None:
    """Makes an NFS client drop what it has cached of the folder."""
    with suppress(OSError):
        folder.chmod(folder.stat().st_mode)
