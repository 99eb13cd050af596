from matrix.launcher.groups import Backlog
from matrix.model.launcher_messages import Attempt


def test_a_backlog_runs_low_once_when_half_of_it_is_gone():
    backlog = Backlog()
    backlog.extend([Attempt(n, n, 1, []) for n in range(6)], now=0.0)
    backlog.mark_full()
    low = [backlog.ran_low() for _ in iter(backlog.take, None)]
    assert low == [False, False, True, False, False, False]
