from types import SimpleNamespace

import pytest
from airflow.sdk.log import mask_secret

from taskiter_runner.core.outcome_block import SUCCESS, OutcomeBlock
from taskiter_runner.storage import ledger as ledgers
from taskiter_runner.storage import segments
from taskiter_runner.storage.results import sections as of_sections
from taskiter_runner.storage.results.reader import PartReader
from taskiter_runner.storage.xcom_access import XComOwner, XComWriter


@pytest.fixture
def rig(monkeypatch, server, ti):
    for module in (of_sections, ledgers):
        monkeypatch.setattr(module, "MOST_ROWS", 10)
    ledger, encoded, encode = ledgers.Ledger(range(100)), [], segments.encode
    monkeypatch.setattr(segments, "encode", lambda block, part: encoded.append(part) or encode(block, part))
    sections = of_sections.Sections(SUCCESS, "values", ledger, XComWriter(ti), may_inline=False)

    def finish(indexes, value="1"):
        block = OutcomeBlock(
            list(indexes), *([each] * len(indexes) for each in (SUCCESS, 7)), values=[value] * len(indexes)
        )
        ledger.index.set(block.indexes, block.states, ledger.append(block))

    def values():
        sections.refresh(ledger.index)
        return list(
            PartReader(sections.links, lambda task, key: XComOwner("dag", "run", task).get(key), "values").texts()
        )

    return SimpleNamespace(finish=finish, values=values, work_ahead=sections.work_ahead, encoded=encoded, ledger=ledger)


def test_values_are_in_index_order_however_the_items_finished(rig):
    finished = []
    for indexes in ([50, 3], range(60, 95), [0, 99], range(4, 50), [1], [2]):
        rig.finish(indexes)
        rig.work_ahead(2)
        finished += indexes
        assert rig.values() == [(index, "1") for index in sorted(finished)]


def test_segments_in_order_are_stored_as_they_are_and_only_one_with_a_new_row_again(rig, server):
    for start in range(0, 100, 10):
        rig.finish(range(start, start + 10))
    assert not rig.work_ahead(20)
    assert len(server.values) == rig.encoded.count("values") == 10
    in_ledger = rig.ledger.file.read(0, rig.ledger.file.end)
    assert all(piece["text"].encode() in in_ledger for (piece,) in server.values.values())
    rig.finish([42], "2")
    assert rig.values() == [(index, "2" if index == 42 else "1") for index in range(100)]
    assert len(server.values) == 11


def test_many_small_segments_make_few_sections(rig, server):
    for index in range(100):
        rig.finish([index])
    assert len(rig.values()) == 100 and len(server.values) == 7


def test_stored_records_are_written_again_once_they_show_a_secret(server, ti):
    ledger = ledgers.Ledger(range(1))
    sections = of_sections.Sections(SUCCESS, "records", ledger, XComWriter(ti), may_inline=True)
    ledger.index.set([0], [SUCCESS], ledger.append(OutcomeBlock([0], [SUCCESS], [7], labels=["a section-secret"])))
    sections.refresh(ledger.index)
    mask_secret("section-secret")
    ledger.mask_again(0, ledger.end)
    sections.refresh(ledger.index)
    assert [block.labels for block in PartReader(sections.links, None, "records")] == [["a ***"]]
