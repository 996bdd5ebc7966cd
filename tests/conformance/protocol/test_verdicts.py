from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from taskiter_conformance.protocol import report, suite
from taskiter_conformance.protocol.case import Case
from taskiter_conformance.protocol.cases.requests import expect_all_covered
from taskiter_conformance.protocol.checks import PATCHED, RUNNER, STOCK, SUPERVISOR, WITH_RUNNER, Failure
from taskiter_conformance.protocol.suite import Result, judge
from taskiter_conformance.stack import StackError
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


@pytest.mark.parametrize(
    "outcomes", [{STOCK: [None, None, None, "crossed"], SUPERVISOR: ["crossed"]}, {SUPERVISOR: ["crossed", None]}]
)
def test_a_race_that_stock_wins_by_luck_does_not_fail_another_stock_runner(outcomes):
    left = {pairing: iter(each) for pairing, each in outcomes.items()}
    results = judge(CASE, lambda case, pairing, _: Result(case, pairing, 0, next(left.get(pairing, iter(())), None)))
    assert report.row(results, 0).split()[-2] == "fault"
    assert not any(result.counts_against for result in results)


def test_any_error_names_its_case():
    def attempt(error):
        def outside(job):
            raise error

        rig = SimpleNamespace(job=lambda *_: nullcontext(SimpleNamespace(seconds=1, log=lambda: "")))
        return suite.attempt(rig, replace(CASE, outside=outside), PATCHED, 1)

    assert "FAIL a <case> (patched runner, patched supervisor): KeyError" in report.summary([attempt(KeyError("x"))])
    with pytest.raises(StackError, match=r"'a <case>' \(patched runner, patched supervisor\): .*has ended"):
        attempt(StackError("the API server has ended"))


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
