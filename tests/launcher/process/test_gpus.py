"""The variables of each maker's runtime, checked against how its manual says that it reads them."""

import os

import pytest

from matrix.launcher.process import gpus
from matrix.launcher.process.gpus import CUDA, HIP, LEVEL_ZERO, ORDINAL, ROCR

ALL = [str(number) for number in range(8)]
BY_SLURM = dict.fromkeys((CUDA, ROCR, LEVEL_ZERO, ORDINAL), "4,5,6")


def left_by(devices, variables, *names):
    setting = next((variables[name] for name in names if name in variables), None)
    places = range(len(devices)) if setting is None else map(int, setting.split(","))
    return [devices[place] for place in places if place < len(devices)]


def seen_by_runtimes(variables, maker):
    if maker != "amd":
        return [left_by(ALL, variables, {"nvidia": CUDA, "intel": LEVEL_ZERO}[maker])]
    devices = left_by(ALL, variables, ROCR)
    return [left_by(devices, variables, HIP, CUDA)] + [
        left_by(devices, variables, ORDINAL) for name in variables if name == ORDINAL
    ]


@pytest.mark.parametrize(
    ("maker", "is_known", "node"),
    [
        ("nvidia", False, BY_SLURM),
        ("intel", False, BY_SLURM),
        ("amd", True, BY_SLURM),
        ("amd", False, BY_SLURM),
        ("amd", False, {ROCR: "4,5,6"}),
        ("amd", False, {HIP: "4,5,6"}),
        ("amd", True, {ROCR: "4,5,6", CUDA: "0,1,2"}),
        ("amd", False, {ROCR: "3,4,5,6", HIP: "1,2,3"}),
        ("intel", False, {LEVEL_ZERO: "4,5,6"}),
    ],
)
def test_a_task_sees_its_own_devices_and_no_others(monkeypatch, maker, is_known, node):
    monkeypatch.setattr(os, "environ", dict(node))
    monkeypatch.setattr(gpus, "has_amd_driver", lambda: is_known)
    assert gpus.named_gpus()[0] == ["4", "5", "6"]
    changes = {name.decode(): value for name, value in gpus.gpu_variables(["5", "6"]).items()}
    task = {name: value.decode() for name, value in changes.items() if value}
    assert node.keys() <= changes.keys()
    assert all(seen == ["5", "6"] for seen in seen_by_runtimes(task, maker))
