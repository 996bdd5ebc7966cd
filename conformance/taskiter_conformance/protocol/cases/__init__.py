"""Every case, in the order of the table."""

from taskiter_conformance.protocol.cases import callers, children, requests, serving, stopping

CASES = (*requests.CASES, *callers.CASES, *children.CASES, *serving.CASES, *stopping.CASES)
