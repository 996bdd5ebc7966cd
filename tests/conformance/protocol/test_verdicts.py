from xml.etree import ElementTree

import pytest

from taskiter_conformance.protocol import report
from taskiter_conformance.protocol.case import PATCHED, RUNNER, STOCK, SUPERVISOR, WITH_RUNNER, Case, Failure
from taskiter_conformance.protocol.cases.requests import expect_all_covered
from taskiter_conformance.protocol.suite import Result, judge
from taskiter_runner.cli import main

CASE = Case("a <case>", WITH_RUNNER, print)


def judged(*failing):
    return judge(CASE, lambda case, pairing, _: Result(case, pairing, 0, "\x1b<&" if pairing in failing else None))


@pytest.mark.parametrize(
    ("failing", "counted"),
    [
        ([STOCK, SUPERVISOR], []),
        ([STOCK, SUPERVISOR, RUNNER], [RUNNER]),
        ([STOCK, PATCHED], [PATCHED]),
        ([SUPERVISOR], [SUPERVISOR]),
    ],
)
def test_a_failure_counts_on_a_patched_side_or_where_stock_passes(failing, counted):
    assert [result.pairing for result in judged(*failing) if result.counts_against] == counted


def test_one_lucky_run_of_stock_does_not_set_the_bar():
    stock_runs = iter([None, "crossed replies"])

    def attempt(case, pairing, _):
        return Result(case, pairing, 0, next(stock_runs) if pairing == STOCK else None if pairing.runner else "crossed")

    assert not any(result.counts_against for result in judge(CASE, attempt))


def test_the_table_and_the_xml_tell_a_stock_fault_from_a_failure():
    results = judged(STOCK, RUNNER)
    assert report.row(results, 0).split()[2:] == ["fault", "FAIL", "pass", "pass"]
    assert "1 FAILED" in report.summary(results)
    suites = ElementTree.fromstring(report.junit(results))
    assert [suite.get("skipped") + suite.get("failures") for suite in suites] == ["10", "01", "00", "00"]
    assert suites.find("*/*/failure").get("message") == "?<&"


def test_a_new_request_type_fails_the_suite():
    with pytest.raises(Failure, match=r"request types GetUnicorn$"):
        expect_all_covered(["GetVariable", "SucceedTask", "UpdateHITLDetail", "GetUnicorn"], ["GetVariable"])


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--chaos", "0"], "1 or more"),
        (["--seed", "1"], "add --chaos"),
        (["--chaos", "1", "x"], "neither TEXT"),
        (["unicorn"], "no case has"),
        (["--junit", "no/such.xml"], "folder"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(capsys, arguments, error):
    assert main(["conformance", *arguments]) == 2
    assert error in capsys.readouterr().err
