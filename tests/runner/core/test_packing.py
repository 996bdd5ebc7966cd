import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from taskiter_runner.core import packing
from taskiter_runner.report.format import decode

values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@settings(derandomize=True, deadline=None, database=None)
@given(values, st.integers(200, 400))
def test_pieces_are_small_and_make_the_value_again(member, most):
    value = json.loads(json.dumps({"version": 2, "member": member}))
    pieces = packing.pack(value, "name", keep=["version"], most=most)
    assert all(packing.fits(piece, most) for piece in pieces)
    assert (pieces[0]["version"], len(packing.further_keys(pieces[0]))) == (2, len(pieces) - 1)
    assert packing.unpack(pieces) == value


@pytest.mark.parametrize("value", ['"' * 600, "é" * 200, [[1, 1]] * 100, [0.5] * 100])
def test_escapes_and_the_binary_form_count_towards_the_size(value):
    assert len(value if isinstance(value, str) else json.dumps(value)) < 1000
    assert not packing.fits(value, 1000)


def test_a_packed_report_of_the_second_format_opens():
    first, second = (json.loads((Path(__file__).parents[1] / f"report/report-v{n}.json").read_text()) for n in (1, 2))
    assert decode(*second) == replace(decode(first), version=2)
