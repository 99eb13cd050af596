"""Where locks are refused, a store does what it does elsewhere, bar keeping other hosts out.

Here only this process's own locks are refused. tests/filesystem refuses the engines' too.
"""

import errno
import fcntl
import os

import pytest

from novht import Store, StoreError
from tests.novht.test_store import (  # noqa: F401
    store,
    test_a_closed_store_says_so,
    test_a_scan_does_not_see_writes_made_during_it,
    test_a_scan_reads_no_further_than_it_is_asked,
    test_batches_and_scans_agree_with_a_dictionary_across_reopening,
    test_closing_does_not_wait_for_an_unfinished_scan,
    test_compacting_gives_back_the_space_of_removed_keys,
    test_readers_see_each_batch_whole_while_others_write_and_compact,
)

pytestmark = pytest.mark.usefixtures("engine")


@pytest.fixture(autouse=True)
def _no_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "lockf", refuse)


def test_a_process_that_was_killed_as_it_opened_the_store_keeps_nobody_out(tmp_path):
    Store(tmp_path).close()
    (tmp_path / "LOCK").unlink(missing_ok=True)
    (tmp_path / "LOCK").symlink_to("/proc/self/fd/999")
    with Store(tmp_path), pytest.raises(StoreError, match="lock"):
        Store(tmp_path)
