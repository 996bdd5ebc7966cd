from hypothesis import given, settings
from hypothesis import strategies as st

from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.storage.results.format import VERSION, Handle
from taskiter_runner.storage.results.iterable import XComIterable, value_at_index
from taskiter_runner.storage.results.pieces import inline_links


def result_with(indexes, page_size, lists_firsts):
    links = []
    for start in range(0, 40, page_size):
        own = list(range(start, start + page_size))
        links += inline_links("t", OutcomeBlock(own, values=[str(-i) if i in indexes else None for i in own]), "values")
    for link in () if lists_firsts else links:
        link.first = None
    return XComIterable([Handle(VERSION, "d", "r", "t", 40, links)], fetch=None)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(0, 39)), st.integers(1, 5), st.lists(st.integers(0, 45), min_size=5), st.booleans())
def test_a_value_is_found_by_its_index_whatever_the_gaps_and_the_order_of_asking(present, page_size, asked, firsts):
    result = result_with(sorted(present), page_size, firsts)
    assert [value_at_index(result, index) for index in asked] == [
        -index if index in present else None for index in asked
    ]
