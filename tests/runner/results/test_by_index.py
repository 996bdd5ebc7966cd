from hypothesis import given, settings
from hypothesis import strategies as st

from taskiter_runner.storage import codec
from taskiter_runner.storage.results.format import VERSION, Handle, Page, Part
from taskiter_runner.storage.results.iterable import XComIterable, value_at_index


def result_with(indexes, page_size, lists_firsts):
    chunks = [indexes[start : start + page_size] for start in range(0, len(indexes), page_size)]
    pages = [
        Page(VERSION, f"p.{number}", [(index, 1) for index in chunk], "\n".join(codec.encode(-i) for i in chunk))
        for number, chunk in enumerate(chunks)
    ]
    part = Part("t", "p", [len(chunk) for chunk in chunks], pages, [chunk[0] for chunk in chunks if lists_firsts])
    return XComIterable([Handle(VERSION, "d", "r", "t", 40, [part])], fetch=None)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(0, 39)), st.integers(1, 5), st.lists(st.integers(0, 45), min_size=5), st.booleans())
def test_a_value_is_found_by_its_index_whatever_the_gaps_and_the_order_of_asking(present, page_size, asked, firsts):
    result = result_with(sorted(present), page_size, firsts)
    assert [value_at_index(result, index) for index in asked] == [
        -index if index in present else None for index in asked
    ]
