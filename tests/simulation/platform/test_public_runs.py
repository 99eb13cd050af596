"""Other people's inputs, unchanged, and where there is one, ElastiSim's own output."""

import csv
import gzip

import pytest

from matrix.formats.elastisim.application import read_application
from matrix.formats.elastisim.platform import read_platform
from matrix.formats.elastisim.scenario import read_scenario
from matrix.simulation.platform.batch import simulate
from matrix.simulation.platform.results import write_csv_files
from tests.simulation.platform.support import DATA, needs_data

pytestmark = needs_data

SHORT = "epcc/cirrus-cpu-simple-moldable-short"


def run(name):
    return simulate(read_scenario(DATA / name / "data/input/configuration.json", DATA / name))


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(
    ("name", "jobs"),
    [(SHORT, 9), pytest.param("epcc/cirrus-cpu-simple-rigid", 11_635, marks=pytest.mark.slow)],
)
def test_every_start_and_end_is_elastisims(name, jobs):
    theirs = rows(DATA / name / "data/output/job_statistics.csv")
    outcomes = run(name).outcomes
    assert len(outcomes) == jobs
    assert [time for one in outcomes for time in (one.started, one.ended)] == pytest.approx(
        [float(row[key]) for row in theirs for key in ("Start Time", "End Time")], rel=1e-5
    )


def test_both_files_of_the_short_run_are_elastisims_byte_for_byte(tmp_path):
    jobs, nodes = write_csv_files(run(SHORT), tmp_path)
    theirs = DATA / SHORT / "data/output"
    assert jobs.read_bytes() == (theirs / jobs.name).read_bytes()
    assert nodes.read_bytes() == gzip.decompress((theirs / f"{nodes.name}.gz").read_bytes())


@pytest.mark.parametrize(
    ("name", "jobs"), [("wagomu", 8), pytest.param("example-project", 500, marks=pytest.mark.slow)]
)
def test_every_job_completes_and_no_node_is_allocated_twice(name, jobs):
    results = run(name)
    assert [outcome.is_killed for outcome in results.outcomes] == [False] * jobs
    job_on = {}
    for change in results.changes:
        for node in change.taken:
            assert node not in job_on
            job_on[node] = change.job
        assert all(job_on.pop(node) == change.job for node in change.released)
    assert not job_on
    assert {change.job for change in results.changes if change.taken} == set(range(jobs))


def test_the_examples_of_the_documentation_are_read():
    examples = DATA / "docs-examples"
    assert {len(read_platform(path).nodes) for path in examples.glob("*.xml")} == {128}
    application = read_application(examples / "application-model-1.json")
    assert len(list(application.all_tasks())) == 8
