"""A job's files in submitit's folder."""

import json
import os
import pickletools
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import cloudpickle
from submitit.core.utils import JobPaths

Outcome = Literal["success", "error"]


class Receipt(NamedTuple):
    """Where the jobs of one submission have gone."""

    dir: str
    job: int
    ranks: int

    def save(self, of_jobs: Iterable[JobPaths]) -> None:
        for path in set(map(_receipt_path, of_jobs)):
            path.write_text(json.dumps(self._asdict()))

    @classmethod
    def load(cls, paths: JobPaths) -> "Receipt":
        try:
            saved = json.loads(_receipt_path(paths).read_bytes())
        except FileNotFoundError:
            raise ValueError(
                f"no job {paths.job_id} was submitted to MATRIX with the folder {paths.folder}. "
                "Give the executor's folder, and the job's `job_id`."
            ) from None
        return cls(*(saved[name] for name in cls._fields))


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


def replace_pickle(path: Path, value: object) -> None:
    """Whenever its writer or its host dies, the file is whole: the earlier one, or the new."""
    # The attempt on a node that was given up for lost may still be writing its own.
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        with partial.open("wb") as file:
            cloudpickle.dump(value, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial(path: Path) -> None:
    """What was left by writers of `replace_pickle` that were killed."""
    for partial in path.parent.glob(f"{path.name}.*.partial"):
        partial.unlink(missing_ok=True)


def outcome(paths: JobPaths) -> Outcome | None:
    """Reads only the start of a rank's result, which may be large."""
    try:
        with paths.result_pickle.open("rb") as file:
            first = next(word for _, word, _ in pickletools.genops(file) if isinstance(word, str))
    except FileNotFoundError:
        return None
    return "success" if first == "success" else "error"


def final_outcome(ranks: Iterable[JobPaths]) -> Outcome | None:
    """Results are final once every rank has one. Until then, another attempt may replace them."""
    found = set()
    for paths in ranks:
        if (own := outcome(paths)) is None:
            return None
        found.add(own)
    return "error" if "error" in found else "success"


def refresh(folder: Path) -> None:
    """Makes an NFS client drop what it has cached of the folder."""
    with suppress(OSError):
        folder.chmod(folder.stat().st_mode)
