"""A Snakefile of short jobs on the real Slurm, and what Slurm's controller has logged of it."""

import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.faults.support import kill, lines

SNAKEFILE = """
rule all:
    input: expand("counts/{sample}", sample=range(SAMPLES))

rule align:
    output: "aligned/{sample}"
    shell: "echo $SLURM_JOB_ID >> starts; echo {wildcards.sample} >> {output}"

rule count:
    input: "aligned/{sample}"
    output: "counts/{sample}"
    shell: "echo $SLURM_JOB_ID >> starts; cat {input} >> {output}"
"""


class Workflow:
    """Two jobs for each sample. Snakemake runs on the login node, outside any allocation."""

    def __init__(self, matrix, slurm, jobs):
        self._matrix, self._slurm, self._samples = matrix, slurm, jobs // 2
        (matrix.cwd / "Snakefile").write_text(SNAKEFILE.replace("SAMPLES", str(self._samples)))

    def start(self, *options):
        with (self._matrix.cwd / "said").open("w") as said:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "snakemake", "--jobs", "unlimited", *options],
                env=self._matrix.env,
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
                **self._slurm.options,
            )

    def said(self):
        return (self._matrix.cwd / "said").read_text()[-5000:]

    def starts(self):
        """The Slurm job in which each rule's command has started."""
        return lines(self._matrix.cwd / "starts")

    def is_complete(self):
        found = {path.name: path.read_text() for path in self._matrix.cwd.glob("counts/*")}
        return found == {str(sample): f"{sample}\n" for sample in range(self._samples)}

    def kill_node(self):
        """Every process of a Slurm job on one node that is running a rule. False if none is."""
        place = max(filter(all, map(_place, self._slurm.processes("-m snakemake"))), default=None)
        if place:
            kill(*(one for one in self._slurm.processes() if _place(one) == place))
        return bool(place)

    def _log(self):
        return Path(self._matrix.env["SLURM_CONF"]).with_name("slurmctld.log").read_text()

    def submitted(self):
        return re.findall(r"submit_batch_job: JobId=(\d+) InitPrio", self._log())

    def ran(self):
        return re.findall(r"(?:sched: Allocate|_start_job: Started) JobId=(\d+)", self._log())


def _place(process):
    with suppress(psutil.Error):
        variables = process.environ()
        return variables.get("SLURM_JOB_ID"), variables.get("SLURMD_NODENAME")
    return None, None
