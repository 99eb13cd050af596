"""What `explain` says of CPU models and of memory by width."""

from matrix.cli.render.estimates import TaskEstimate
from matrix.planning.memory import Footprint
from matrix.planning.series import Prediction

MB = 1 << 20


def test_models_are_listed_slowest_first_and_memory_from_the_narrowest_width_seen():
    fields = dict.fromkeys(TaskEstimate._fields) | {"kind": "p", "jobs": [1], "host_speeds": {}}
    fields |= {"cpus": 4, "seconds": 2, "upper_seconds": 3, "runs": 20}
    fields["footprint"] = Footprint(Prediction(100 * MB, 0, "", 0), 4, 10 * MB, 0, is_measured=True)
    fields["cpu_models"] = {
        "new": {"speed": 1, "serial_share": 0},
        "old": {"speed": 0.5, "serial_share": None},
    }
    estimate = TaskEstimate(**fields)
    assert estimate.lines()[3:] == [
        "  memory by width: 100M on 4, 140M on 8, 220M on 16 cores",
        "  on old: speed 0.50",
        "  on new: speed 1.00, speedup 2.0 on 2, 4.0 on 4, 8.0 on 8, 16.0 on 16 cores"
        " (0% is serial)",
    ]
    assert "footprint" not in estimate.row()
