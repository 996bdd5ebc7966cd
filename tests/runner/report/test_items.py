"""Searching, log lines and values, as plain logic."""

import json
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pendulum
import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskiter_runner.core.outcome import Fault
from taskiter_runner.core.outcome_block import CODES, FAILED, VALUE_HAS_SECRET, OutcomeBlock
from taskiter_runner.items.previews import encoded_input, preview
from taskiter_runner.report.items.logs import Sieve
from taskiter_runner.report.items.search import Search
from taskiter_runner.report.items.values import as_text
from taskiter_runner.report.rerun.plan import Choice
from taskiter_runner.sdk.masking import fit_to_store
from taskiter_runner.storage import codec
from taskiter_runner.storage.masking import MOST_SEARCHED, masked_block
from taskiter_runner.storage.results.entries import RECORD_STATES, Entries, Entry
from taskiter_runner.storage.results.format import VERSION, Handle
from taskiter_runner.storage.results.pieces import inline_links

TEXTS = st.text('aB :"\\/É山\n', max_size=8)


@pytest.mark.parametrize(
    ("text", "index"), [(" 17 ", 17), ("1,017", 1017), ("#3", 3), ("a.b[2][5]", 5), ("1,2", None), ("²", None)]
)
def test_ordinary_spellings_of_an_index_are_understood(text, index):
    assert Search(text=text).index == index


@given(TEXTS, TEXTS, st.integers(0, 20), st.integers(0, 20))
def test_the_quick_look_at_a_block_misses_no_match(label, message, start, length):
    block = OutcomeBlock([0], [FAILED], labels=[label], faults=[fault := Fault("KeyError", message)])
    search = Search(text=f"{label} {fault}".upper()[start : start + length])
    assert search.has_words(Entry.at(block, 0))
    assert search.may_match(block) and not Search(text="absent").may_match(block)


@given(
    st.lists(st.sampled_from(RECORD_STATES), max_size=30), st.sampled_from([None, *RECORD_STATES]), st.integers(0, 30)
)
def test_reading_a_few_segments_at_a_time_gives_each_entry_once(states, state, start):
    def links(wanted):
        indexes = [at for at, one in enumerate(states) if one == wanted]
        whole = OutcomeBlock(indexes, [CODES[wanted]] * len(indexes))
        return [link for at in range(0, len(whole), 3) for link in inline_links("t", whole.cut(at, at + 3), "records")]

    handle = Handle(VERSION, "d", "r", "t", len(states), records={each: links(each) for each in CODES})
    entries, found, at = Entries(handle, None), [], start
    while at < len(states):
        indexes = entries.reach(range(at, len(states)), state, 2)
        some = list(entries.between(indexes, state))
        assert len(some) <= 6 or state in (None, "unfinished")
        found, at = found + some, indexes.stop
    expected = [(index, each) for index, each in enumerate(states) if index >= start and state in (None, each)]
    assert [(entry.index, entry.state) for entry in found] == expected


def sifted(index, records, is_batched=False, names=()):
    sieve = Sieve("t", index, is_batched=is_batched, names=names)
    for record in records:
        sieve.add(json.dumps({"event": record, "level": "info"} if isinstance(record, str) else record).encode())
    return [line.text for line in sieve.lines]


def test_an_item_gets_its_own_lines_and_those_that_continue_them():
    own = ["t[1]: a", {"event": "continued"}, "t[1] (x) failed: b"]
    others = ["t[11]: c", {"event": "its own"}, "u.t[1]: d", "t[2]: t[1]: e", "   t[1] (x), t[2]", {"event": "f"}]
    assert sifted(1, [*own, *others]) == ["t[1]: a", "continued", "t[1] (x) failed: b"]
    batches = [f"t[{first}] (batch of 10): x" for first in (0, 10, 20)]
    assert sifted(19, batches, is_batched=True) == [batches[1]]


def test_a_batch_with_gaps_has_the_items_that_it_lists():
    whole, retry = "t[0] (batch of 10, x): a", ["t[2] (batch of 3) has the items 2,7-8", "t[2] (batch of 3): b"]
    last = "t[2] (batch of 1): c"
    seen = {index: sifted(index, [whole, *retry, last], is_batched=True) for index in (2, 3, 8, 9)}
    assert seen == {2: [whole, *retry, last], 3: [whole], 8: [whole, *retry], 9: [whole]}


def test_of_very_many_lines_the_first_and_the_last_are_kept():
    lines = sifted(0, (f"t[0]: {n}" for n in range(2000)))
    assert lines[249:252] == ["t[0]: 249", "(1,500 more are in the task's log)", "t[0]: 1750"]
    assert len(lines) == 501


def test_the_lines_of_a_batch_that_name_the_item_are_kept_wherever_they_stand():
    lines = sifted(500, (f"t[0] (batch of 1000): row {n} and 1{n}" for n in range(1000)), True, ["500"])
    assert lines[250:253] == [
        "(250 more are in the task's log)",
        "t[0] (batch of 1000): row 500 and 1500",
        "(249 more are in the task's log)",
    ]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (datetime(2030, 1, 2, 3, tzinfo=UTC), "2030-01-02T03:00:00+00:00"),
        (datetime(2030, 1, 2, 3, tzinfo=ZoneInfo("Asia/Tokyo")), "2030-01-02T03:00:00+09:00"),
        (pendulum.datetime(2030, 1, 2, tz=pendulum.FixedTimezone(-3600)), "2030-01-02T00:00:00-01:00"),
        ([date(2030, 1, 2), timedelta(minutes=90)], ["2030-01-02", "1:30:00"]),
        ({"tokens": 7, "maxTokens": 1, "tokenizer": "bpe", "secretary": "Ann", "token_count": 2}, None),
    ],
)
def test_a_value_is_shown_as_people_write_it(value, shown):
    assert json.loads(as_text(codec.encode(value))) == (shown or value)


@pytest.mark.parametrize("name", ["tokens", "access_tokens", "session_tokens", "secretary_password", "secretArray"])
def test_a_name_that_only_looks_harmless_stays_hidden(name):
    assert "hunter" not in as_text(json.dumps({name: "hunter"})) + preview({name: "hunter"})


def test_a_text_is_measured_as_it_is_shown_and_all_of_that_is_searched_for_secrets():
    from airflow.sdk._shared.secrets_masker import _secrets_masker

    stored = codec.encode(text := "山" * 20_000 + "hunter2-of-the-tail")
    assert json.loads(as_text(stored, MOST_SEARCHED)) == json.loads(encoded_input({"": text}))[""] == text
    with pytest.raises(ValueError, match="did not search all"):
        as_text(stored, 64_000)
    with pytest.raises(ValueError, match="66 KB"):
        as_text(codec.encode("山" * 22_000))
    _secrets_masker().add_mask("hunter2-of-the-tail")
    fault = Fault("ValueError", "cut", long_message=text)
    masked = masked_block(OutcomeBlock([0], [1], values=[stored], faults=[fault], reasons=[text]))
    assert masked.flags == [VALUE_HAS_SECRET]
    assert masked.faults[0].long_message == masked.reasons[0] == "山" * 20_000 + "***"


def test_a_key_that_is_stored_cut_is_found_and_chosen_by_the_whole():
    block = OutcomeBlock([0], [FAILED], keys=[fit_to_store(key := "k" * 265)])
    search, entry = Search(text=key), Entry.at(block, 0)
    assert search.may_match(block) and search.has_words(entry) and search.is_key_of(entry)
    assert not Search(text=key + "k").has_words(entry)
    assert Choice(keys=frozenset([key, key + "k"])).keys_of(entry) == {key}


def test_a_value_is_masked_at_any_depth_and_one_that_is_too_large_or_deep_says_so():
    assert "hunter" not in as_text('{"a":' * 30 + '[{"Password":"hunter"}]' + "}" * 30)
    assert as_text('"\\ud800 \\u009b"') == '"\ufffd \ufffd"'
    for stored, reason in {json.dumps("x" * 70_000): "70 KB", "[" * 5000 + "]" * 5000: "too deeply"}.items():
        with pytest.raises(ValueError, match=reason):
            as_text(stored)
