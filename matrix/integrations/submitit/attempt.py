"""One rank's attempt at a job: the program that the job's script runs.

It stands in for submitit's `process_job`, which deletes a checkpoint before it renames the next,
and refuses to go on from a half-written one.

MATRIX sends SIGTERM for an allocation's end, the time limit, a cancel or another rank's failure,
and itself decides whether the task runs again. An attempt that finds final results calls nothing.
"""

import os
import signal
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from submitit.core.logger import get_logger
from submitit.core.utils import JobPaths, pickle_load
from submitit.helpers import DelayedSubmission, TorchDistributedEnvironment

from matrix.integrations.submitit import files
from matrix.integrations.submitit.environment import STARTED, STOPPED, MatrixJobEnvironment
from matrix.integrations.submitit.parameters import is_checkpointable

SETTLE_S = 0.5
"""A batch system signals processes in no order. So a function may fail because its child has died,
just before our own signal comes."""
OTHERS_S = 5.0
"""A rank's failure stops the others. They get this long to end with results of their own."""
EARLY_S, EARLY = 5.0, 0.1
"""A signal this close to the time limit, in seconds and as a part of it, is for the limit. Another
node may have started the task a little sooner."""
POLL_S = 0.1

log = get_logger()


class SubmititAttempt:
    def __init__(self) -> None:
        self._env = env = MatrixJobEnvironment()
        self._paths = env.paths
        folder = os.environ["SUBMITIT_FOLDER"]
        self._ranks = [JobPaths(folder, env.job_id, rank) for rank in range(env.num_tasks)]
        self._released = self._paths.folder / f"{env.job_id}_released"
        """Exists once rank 0 needs the other ranks no more."""
        self._tag = files.attempt_tag()
        self._call: DelayedSubmission | None = None
        self._is_stopping = self._is_over = False

    def run(self) -> int:
        """Returns the exit status."""
        if final := self._final_outcome():
            log.info("Not running again, as there is a result: %s", self._paths.result_pickle)
            return int(final == "error")
        self._clear()
        self._handle_signals()
        log.info("Starting with %s", self._env)
        try:
            return self._run()
        except BaseException:
            if self._is_stopping:
                return STOPPED
            return self._on_exception(traceback.format_exc())

    def _clear(self) -> None:
        """Removes what this rank has left in an earlier attempt, but for its checkpoint."""
        self._paths.result_pickle.unlink(missing_ok=True)
        files.remove_drafts(self._paths.result_pickle)
        if not self._env.global_rank:
            self._released.unlink(missing_ok=True)
            files.remove_drafts(self._paths.submitted_pickle)

    def _run(self) -> int:
        self._call = DelayedSubmission.load(self._paths.submitted_pickle)
        result = self._call.result()
        self._is_over = True
        if self._is_stopping:  # What it has returned may be the work of a broken run.
            return STOPPED
        self._save("success", result)
        log.info("Job completed successfully")
        return 0

    def _on_exception(self, trace: str) -> int:
        self._is_over = True
        log.error("Submitted job triggered an exception\n%s", trace.rstrip())
        time.sleep(SETTLE_S)
        if self._is_stopping and not self._failure_of_another():
            return STOPPED
        self._save("error", trace)
        until = time.monotonic() + OTHERS_S
        while not (self._is_stopping or self._final_outcome() or time.monotonic() > until):
            time.sleep(POLL_S)
        return 1

    def _final_outcome(self) -> files.Outcome | None:
        files.refresh(self._paths.folder)
        return files.final_outcome(self._ranks)

    def _handle_signals(self) -> None:
        numbers = (signal.SIGTERM, self._env._usr_sig())
        for number in numbers:
            signal.signal(number, self._on_signal)

        def forget() -> None:
            """A forked child, such as a pool's worker, must die of a signal and not checkpoint."""
            for number in numbers:
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, signal.SIG_DFL)

        os.register_at_fork(after_in_child=forget)

    def _on_signal(self, number: int, _: object) -> None:
        was_stopping, self._is_stopping = self._is_stopping, True
        if was_stopping or self._is_over:
            return
        call = self._call
        timed_out = call is not None and _has_timed_out(call)
        why = "timed-out" if timed_out else "stopped"
        log.warning("Caught signal %s: this job is %s.", signal.Signals(number).name, why)
        if failure := self._failure_of_another():
            self._give_up(failure)
        if call is None or not is_checkpointable(call):
            if timed_out:
                self._give_up("timed-out and not checkpointable")
            self._env._requeue(0)
        if self._env.global_rank:
            # Rank 0 may need this rank's part in a collective operation before it can checkpoint.
            threading.Thread(target=self._exit_after_rank_0, daemon=True).start()
        else:
            self._checkpoint(call, call._timeout_countdown - timed_out)

    def _checkpoint(self, call: DelayedSubmission, countdown: int) -> NoReturn:
        log.info("Calling checkpoint method.")
        try:
            if (following := call._checkpoint_function()) is None:
                self._give_up("checkpoint function returned None")
            following.set_timeout(call._timeout_min, countdown)
            files.replace_pickle(self._paths.submitted_pickle, following)
        except OSError as error:
            log.error("The earlier checkpoint stays, as this one cannot be written: %s", error)
        except Exception:
            self._give_up(f"it could not checkpoint:\n{traceback.format_exc()}")
        if countdown < 0:
            self._give_up("timed-out too many times")
        if len(self._ranks) > 1:
            self._released.touch()
        log.info("Requeued unless it was cancelled (%d remaining timeouts)", countdown)
        self._env._requeue(countdown)

    def _exit_after_rank_0(self) -> None:
        while not (self._released.exists() or files.outcome(self._ranks[0])):
            time.sleep(POLL_S)
            files.refresh(self._paths.folder)
        try:
            if failure := self._failure_of_another():
                self._give_up(failure)
        finally:
            os._exit(STOPPED)

    def _failure_of_another(self) -> str | None:
        files.refresh(self._paths.folder)
        for rank, paths in enumerate(self._ranks):
            if rank != self._env.global_rank and files.outcome(paths) == "error":
                return f"task {rank} has failed:\n{pickle_load(paths.result_pickle)[1]}"
        return None

    def _give_up(self, reason: str) -> NoReturn:
        """Saves the error itself, as the function could catch an exception."""
        message = f"Job not requeued because: {reason}"
        log.error(message)
        self._save("error", message)
        raise SystemExit(STOPPED)

    def _save(self, outcome: files.Outcome, value: object) -> None:
        files.replace_pickle(self._paths.result_pickle, (outcome, value), self._tag)


def _has_timed_out(call: DelayedSubmission) -> bool:
    limit_s = call._timeout_min * 60
    elapsed_s = float(Path("/proc/uptime").read_text().split()[0]) - float(os.environ[STARTED])
    return bool(limit_s) and elapsed_s >= limit_s - min(EARLY_S, EARLY * limit_s)


def _keep_torch_to_own_gpus() -> None:
    """submitit names a GPU by the local rank. That is right only where a cgroup hides the rest."""
    export, name = TorchDistributedEnvironment.export, "CUDA_VISIBLE_DEVICES"
    if not (own := os.environ.get(name)):
        return
    gpus = own.split(",")

    def export_own(
        self: Any, set_cuda_visible_devices: bool = True, overwrite: bool = False
    ) -> Any:
        export(self, False, overwrite)
        if set_cuda_visible_devices:
            os.environ[name] = gpus[self.local_rank % len(gpus)]
        return self

    TorchDistributedEnvironment.export = export_own  # type: ignore[method-assign]


if __name__ == "__main__":
    _keep_torch_to_own_gpus()
    raise SystemExit(SubmititAttempt().run())
