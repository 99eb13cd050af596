"""An executor expects its connection to close, and takes no other ValueError for that."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from matrix import Executor
from matrix.client.session import Session
from matrix.futures.link import SessionLink
from tests.futures.gates import occupied
from zht.client.connection import ConnectionClosed

each_error = pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (ConnectionClosed("closed"), nullcontext),
        (ValueError("our bug"), lambda: pytest.raises(ValueError, match="our bug")),
    ],
    ids=["closed", "bug"],
)


@each_error
def test_questions_to_the_nodes_hide_only_a_closed_connection(local, tmp_path, error, outcome):
    with (
        Executor(local.dir) as pool,
        occupied(pool, tmp_path, 1) as (future,),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(Session, "send", Mock(side_effect=error))
        with outcome():
            assert not future.running()
        with outcome():
            assert not future.cancel()
        with outcome():
            pool.shutdown(wait=False, cancel_futures=True)
    assert future.result() == 0


@each_error
def test_only_a_closed_connection_makes_a_post_break_the_executor(error, outcome):
    reasons = []
    link = SessionLink(
        Mock(Session, post=Mock(side_effect=error)), 1, reasons.append, on_tick=Mock()
    )
    with outcome():
        link.post(print)
    assert reasons == ["closed"] * isinstance(error, ConnectionClosed)


@each_error
def test_the_checks_of_the_cluster_hide_only_a_closed_connection(error, outcome):
    session, reasons = Mock(Session, check=Mock(side_effect=error)), []
    with outcome():
        SessionLink(session, 1, reasons.append, on_tick=Mock())._keep_checking()
    assert reasons == []
