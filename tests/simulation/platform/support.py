"""Small ElastiSim inputs, written to files and read as a user's would be."""

import json
from pathlib import Path

import pytest

from matrix.formats.elastisim.scenario import read_scenario
from matrix.simulation.platform.batch import simulate

SPEED, LINK, PFS_READ, PFS_WRITE = 1e9, 1e9, 3e9, 2e9
NODE_LATENCY_S, PFS_LATENCY_S = 50e-6, 500e-6

DATA = Path(__file__).parents[4] / "shared/data/elastisim"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="ElastiSim's public data is not here")


def platform(nodes=4, link=LINK, attributes="", **properties):
    listed = "".join(f'<prop id="{key}" value="{value}"/>' for key, value in properties.items())
    return f"""<?xml version="1.0"?>
<!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">
<platform version="4.1"><zone id="site" routing="Full">
  <cluster id="c" prefix="n" radical="0-{nodes - 1}" suffix="" speed="{SPEED}f" bw="{link}Bps"
           lat="{NODE_LATENCY_S}s" {attributes}>{listed}</cluster>
  <zone id="store" routing="Full">
    <host id="pfs" speed="1f"><prop id="pfs_host" value="true"/></host>
  </zone>
  <link id="read" bandwidth="{PFS_READ}Bps" latency="{PFS_LATENCY_S}s"/>
  <link id="write" bandwidth="{PFS_WRITE}Bps" latency="{PFS_LATENCY_S}s"/>
  <zoneRoute src="store" dst="c" gw_src="pfs" gw_dst="nc_router" symmetrical="NO">
    <link_ctn id="read"/></zoneRoute>
  <zoneRoute src="c" dst="store" gw_src="nc_router" gw_dst="pfs" symmetrical="NO">
    <link_ctn id="write"/></zoneRoute>
</zone></platform>"""


def cpu(flops=None, pattern="uniform", /, **more):
    work = {} if flops is None else {"flops": flops, "computation_pattern": pattern}
    return {"type": "cpu", **work, **more}


def sending(size, pattern):
    return {"bytes": size, "communication_pattern": pattern}


def io(type, size, pattern="uniform", **more):
    return {"type": type, "bytes": size, "pattern": pattern, **more}


def delay(seconds, pattern="uniform", type="idle", **more):
    return {"type": type, "delay": seconds, "pattern": pattern, **more}


def sequence(*tasks, **more):
    return {"type": "sequence", "tasks": tasks, **more}


def phase(*tasks, **more):
    return {"tasks": tasks, **more}


def model(*phases, **handlers):
    return {"phases": phases, **handlers}


def job(nodes, *tasks, type="rigid", at=0, **more):
    """`nodes` is a number, or the least and the most. `model=` replaces the one phase of tasks."""
    size = (
        {"num_nodes": nodes}
        if type == "rigid"
        else {"num_nodes_min": nodes[0], "num_nodes_max": nodes[1]}
    )
    return {"type": type, "submit_time": at, "model": model(phase(*tasks)), **size, **more}


def write(directory, *jobs, on=None, **settings):
    """Returns the configuration's path. The files name each other as from `directory`."""
    for place, each in enumerate(jobs):
        (directory / f"model{place}.json").write_text(json.dumps(each["model"]))
    listed = [{"application_model": f"/model{n}.json", **each} for n, each in enumerate(jobs)]
    (directory / "jobs.json").write_text(json.dumps({"jobs": listed}))
    (directory / "platform.xml").write_text(on or platform())
    configuration = {
        "jobs_file": "jobs.json",
        "platform_file": "platform.xml",
        "schedule_on_job_submit": True,
        "schedule_on_job_finalize": True,
        "schedule_on_scheduling_point": True,
    }
    (path := directory / "configuration.json").write_text(json.dumps(configuration | settings))
    return path


def run(directory, *jobs, **settings):
    return simulate(read_scenario(write(directory, *jobs, **settings), directory))
