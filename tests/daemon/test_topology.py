"""Made-up machines of two sockets, from the kernel's files to the CPUs that a task is given."""

import os
import random

import pytest

from matrix.cluster.bootstrap.shape import Allotment, Shape
from matrix.daemon import machine, topology
from matrix.launcher.process.gpus import VARIABLES
from matrix.model.resources import CORES, GPUS, Amount
from matrix.node.local.slots import SlotAllocator

# The CPU id of a socket's core's thread, as three makers number two sockets of four cores.
NUMBERINGS = {
    "siblings last": lambda socket, core, thread: 8 * thread + 4 * socket + core,
    "sockets alternate": lambda socket, core, thread: 8 * thread + 2 * core + socket,
    "siblings adjacent": lambda socket, core, thread: 8 * socket + 2 * core + thread,
}
GPU_SOCKETS = {"0": 1, "1": 0, "2": 1, "3": 0}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


@pytest.fixture(params=NUMBERINGS)
def places(request, monkeypatch, tmp_path):
    """Each CPU's socket and core."""
    number, system = NUMBERINGS[request.param], tmp_path / "sys/devices/system"
    places = {number(s, c, t): (s, c) for s in range(2) for c in range(4) for t in range(2)}
    for cpu, (socket, core) in places.items():
        siblings = f"{number(socket, core, 0)},{number(socket, core, 1)}"
        write(system / f"cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
    for socket in range(3):  # The third is memory alone.
        cpus = ",".join(str(cpu) for cpu, place in places.items() if place[0] == socket)
        write(system / f"node/node{socket}/cpulist", cpus)
    monkeypatch.setattr(topology, "ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(places))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return places


def add_nvidia(root):
    for gpu, socket in GPU_SOCKETS.items():
        address, minor = f"0000:{gpu}a:00.0", 3 - int(gpu)
        facts = f"Model: \t\t Made Up\nGPU UUID: \t GPU-{gpu}f\nDevice Minor: \t {minor}"
        write(root / f"proc/driver/nvidia/gpus/{address}/information", facts)
        write(root / f"sys/bus/pci/devices/{address}/numa_node", socket)
        write(root / f"dev/nvidia{minor}", "")


def add_amd(root):
    nodes = root / "sys/class/kfd/kfd/topology/nodes"
    write(nodes / "0/properties", "simd_count 0\ndrm_render_minor 0")
    for gpu, socket in GPU_SOCKETS.items():
        minor = 131 - int(gpu)
        write(nodes / f"{8 + int(gpu)}/properties", f"simd_count 440\ndrm_render_minor {minor}")
        write(root / f"sys/class/drm/renderD{minor}/device/numa_node", socket)
        write(root / f"dev/dri/renderD{minor}", "")


def taker():
    allocator = SlotAllocator(Shape().divide()[0])
    return allocator, lambda cpus, gpus=0: allocator.take(Amount({CORES: cpus, GPUS: gpus}))


def spread(places, slot):
    """Over how many sockets and cores."""
    cores = {places[cpu] for cpu in slot.cpu_ids}
    return len({socket for socket, _ in cores}), len(cores)


def test_a_task_has_whole_cores_of_one_socket(places):
    _, take = taker()
    slots = [take(cpus) for cpus in (6, 4, 2, 4)]
    assert [spread(places, slot) for slot in slots] == [(1, 3), (1, 2), (1, 1), (1, 2)]


def test_a_task_that_fits_no_socket_takes_the_fewest_cores(places):
    _, take = taker()
    assert spread(places, take(10)) == (2, 5)


def test_tasks_of_one_cpu_leave_a_socket_free_and_share_a_core_only_when_they_must(places):
    _, take = taker()
    assert len({places[take(1).cpu_ids[0]] for _ in range(4)}) == 4
    assert spread(places, take(8)) == (1, 4)


def test_odd_tasks_share_one_core(places):
    _, take = taker()
    take(3), take(3), take(8)
    assert spread(places, take(2)) == (1, 1)


@pytest.mark.parametrize("add_gpus", [add_nvidia, add_amd])
def test_a_task_is_near_its_gpus(places, tmp_path, add_gpus):
    add_gpus(tmp_path)
    _, take = taker()
    for slot in (take(4, 2), take(4, 1), take(4, 1)):
        sockets = {GPU_SOCKETS[gpu] for gpu in slot.gpu_ids}
        assert {places[cpu][0] for cpu in slot.cpu_ids} == sockets
        assert len(sockets) == 1


def test_a_gpu_is_found_by_its_uuid_and_keeps_its_cpus_from_other_tasks(
    places, tmp_path, monkeypatch
):
    add_nvidia(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1f")
    _, take = taker()
    assert [{places[cpu][0] for cpu in slot.cpu_ids} for slot in (take(8), take(2, 1))] == [
        {1},
        {0},
    ]


def test_two_nodes_on_one_machine_have_a_socket_each(places, tmp_path):
    add_nvidia(tmp_path)
    for socket, node in enumerate(Shape(nodes=2).divide()):
        assert {places[cpu][0] for cpu in node.cpu_ids} == {socket}
        assert [GPU_SOCKETS[gpu] for gpu in node.gpu_ids] == [socket, socket]


def test_no_cpu_is_given_twice_and_a_task_spans_sockets_only_if_it_fits_none(places, tmp_path):
    add_nvidia(tmp_path)
    (allocator, take), draw, slots = taker(), random.Random(1), []
    for _ in range(500):
        cpus, gpus = draw.randint(1, 9), draw.randint(0, 2)
        while not allocator.free // Amount({CORES: cpus, GPUS: gpus}):
            allocator.release(slots.pop(draw.randrange(len(slots))))
        free = places.keys() - {cpu for slot in slots for cpu in slot.cpu_ids}
        slots.append(slot := take(cpus, gpus))
        assert len(set(slot.cpu_ids) & free) == cpus
        most = max(sum(places[cpu][0] == socket for cpu in free) for socket in range(2))
        assert spread(places, slot)[0] == 1 + (cpus > most)
        taken = [gpu for one in slots for gpu in one.gpu_ids]
        assert (len(slot.gpu_ids), len(taken)) == (gpus, len(set(taken)))


@pytest.mark.parametrize(
    ("allotment", "gpus"),
    [
        (Allotment(16), "0123"),
        (Allotment(8), ""),
        (Allotment(8, has_all_gpus=True), "0123"),
        (Allotment(16, has_all_gpus=False), ""),
        (Allotment(8, gpus=2, gpu_ids=("3", "1")), "13"),
        (Allotment(8, gpus=4, gpu_ids=("4", "5", "6", "7")), "0123"),
        (Allotment(8, gpus=5, gpu_ids=("3", "4", "5", "6", "7")), "0123"),
    ],
)
def test_gpus_that_no_variable_names_are_taken_if_they_are_the_jobs(
    places, tmp_path, allotment, gpus
):
    add_nvidia(tmp_path)
    [node] = Shape().divide(machine=allotment.limit(machine.survey()))
    assert sorted(node.gpu_ids) == list(gpus)


@pytest.mark.parametrize(
    ("cpuinfo", "model"),
    [
        ("cpu family\t: 6\nmodel\t\t: 85\nmodel name\t: Xeon   Gold 6148", "Xeon Gold 6148"),
        ("cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD EPYC", "AMD EPYC 25/1"),
        ("CPU implementer\t: 0x41\nCPU part\t: 0xd4f\n\nCPU part\t: 0xd05", "ARM 0x41 part 0xd4f"),
        ("cpu\t\t: POWER9 (architected), altivec supported\nmodel\t\t: 8335-GTH", "POWER9"),
        ("isa\t\t: rv64imafdc\nuarch\t\t: sifive,u74-mc", "sifive,u74-mc"),
        ("power management:", ""),
        (None, ""),
    ],
)
def test_a_node_knows_its_cpu_model(monkeypatch, tmp_path, cpuinfo, model):
    monkeypatch.setattr(topology, "ROOT", tmp_path)
    if cpuinfo:
        write(tmp_path / "proc/cpuinfo", f"processor\t: 0\n{cpuinfo}")
    [node] = Shape().divide()
    assert node.cpu_model == model
