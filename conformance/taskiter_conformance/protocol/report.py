"""The results as a table for people, and as JUnit XML."""

from __future__ import annotations

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from taskiter_conformance.protocol.checks import PAIRINGS, STOCK
from taskiter_conformance.protocol.suite import Result

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def heading(width: int) -> str:
    return "\n".join(
        _line(f"{side}:".rjust(width), ["patched" if getattr(pairing, side) else "stock" for pairing in PAIRINGS])
        for side in ("runner", "supervisor")
    )


def row(results: Sequence[Result], width: int) -> str:
    cells = ["pass" if result.failure is None else "FAIL" if result.required else "fault" for result in results]
    return _line(results[0].case.name.ljust(width), cells)


def _line(label: str, cells: Sequence[str]) -> str:
    return "  ".join([label, *(cell.ljust(7) for cell in cells)]).rstrip()


def summary(results: Sequence[Result]) -> str:
    lines = []
    if faults := [result for result in results if result.pairing == STOCK and result.failure and not result.required]:
        lines += ["", "What goes wrong on stock Airflow:"]
        lines += [f"  {result.case.name}: {_first_line(result):.160}" for result in faults]
    failures = [result for result in results if result.counts_against]
    for result in failures:
        lines += [
            "",
            f"FAIL {result.case.name} ({result.pairing}): {result.failure}",
            "The end of its log:",
            result.log,
        ]
    verdict = f"{len(failures)} FAILED" if failures else "the patched sides pass, and are nowhere worse than stock"
    return "\n".join([*lines, "", f"{len(results)} runs: {verdict}."])


def junit(results: Sequence[Result]) -> bytes:
    """A suite for each pairing. A fault of a stock side is a skipped test, so that it fails no build."""
    root = ElementTree.Element("testsuites", name="taskiter conformance")
    for pairing in PAIRINGS:
        suite = ElementTree.SubElement(root, "testsuite", name=str(pairing))
        for result in (result for result in results if result.pairing == pairing):
            test = ElementTree.SubElement(
                suite, "testcase", classname=str(pairing), name=result.case.name, time=f"{result.seconds:.3f}"
            )
            if result.failure is not None:
                message = _NOT_XML.sub("?", _first_line(result))
                detail = ElementTree.SubElement(test, "failure" if result.required else "skipped", message=message)
                detail.text = _NOT_XML.sub("?", f"{result.failure}\n{result.log}")
        suite.set("tests", str(len(suite)))
        suite.set("failures", str(len(suite.findall("*/failure"))))
        suite.set("skipped", str(len(suite.findall("*/skipped"))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _first_line(result: Result) -> str:
    return (result.failure or "").partition("\n")[0]
