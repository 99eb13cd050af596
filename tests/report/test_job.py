import json
import random
import re
from html.parser import HTMLParser

import pytest

from matrix.formats.wording import measured
from matrix.report.attempts import TimedAttempt
from matrix.report.axes import time_axis
from matrix.report.balance import MAX_ENTRIES, Balance
from matrix.report.facts import Facts, FailureGroup, TaskName
from matrix.report.job import JobReport

MARKUP = "</title></style><script>x</script><img src='a' \"&amp;"


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_users_text_stays_text_and_the_page_loads_nothing():
    facts = Facts(
        title=MARKUP,
        name_of=lambda task: TaskName(task, MARKUP + "\udcff\x1b"),
        failures=[FailureGroup(MARKUP, 1, TaskName(1), MARKUP)],
    )
    balance = Balance(
        [TimedAttempt(1, ("<b>",), (1,), 0, 1, has_failed=True, hosts=("<img>",))], {}
    )
    page = Parsed(JobReport(facts, balance).page().encode().decode())
    assert not {"script", "img", "b", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    # Title, heading, hint, cause, last words and command.
    assert page.text.count(MARKUP) == 6
    # Band, hint and slowest task.
    assert page.text.count("<b> (<img>)") == 3
    assert r"\udcff\x1b" in page.text


@pytest.mark.parametrize("attempts", [[], [TimedAttempt(1, ("n0",), (1,), 5, 5)]])
def test_a_job_that_took_no_time_has_every_form_of_report(attempts):
    report = JobReport(Facts(title="Job 1"), Balance(attempts, {"n0": 2}))
    assert next(report.lines()) == "Job 1"
    assert "Job 1" in Parsed(report.page()).text
    assert json.loads(json.dumps(report.json(), allow_nan=False))["utilisation"] is None


def test_the_page_of_a_large_job_has_no_element_for_each_task_or_core():
    draw = random.Random(1).random
    attempts = [
        TimedAttempt(
            0, (f"n{core // 32}",), (1,), step + draw() / 2, step + 0.5 + draw() / 2, not step
        )
        for core in range(1024)
        for step in range(10)
    ]
    assert len(attempts) > MAX_ENTRIES
    page = JobReport(Facts(title=""), Balance(attempts, {})).page()
    assert len(Parsed(page).tags) < 500
    assert len(page) < 700_000


def test_times_are_spelled_to_three_figures_or_so():
    values = (0, 0.00042, 0.9999, 12.34, 59.99, 3599.7, 90000)
    assert list(map(measured, values)) == ["0s", "420us", "1s", "12.3s", "1m00s", "1h00m", "25h00m"]


@pytest.mark.parametrize("end", [0, 1e-7, 0.03, 1, 7, 299, 301, 7200, 1e6, 1e9])
def test_a_time_axis_has_a_few_distinct_ticks(end):
    labels = [label for _, label in time_axis(0, end).ticks]
    assert 3 <= len(set(labels)) == len(labels) <= 11


@pytest.mark.parametrize(("count", "shown"), [(0, []), (300 << 10, ["300K"]), (5 << 30, ["5.0G"])])
def test_data_moved_is_a_figure_only_if_there_is_some(count, shown):
    balance = Balance([TimedAttempt(1, ("n0",), (1,), 0, 1)], {})
    report = JobReport(Facts(title="", moved_bytes=count), balance)
    assert report.json()["moved_bytes"] == count
    for text in "\n".join(report.lines()), Parsed(report.page()).text:
        assert re.findall(r"Data moved *([\d.]+[KMG])", text) == shown
