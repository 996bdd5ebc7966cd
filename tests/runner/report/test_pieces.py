import json
import random

from taskiter_runner.report.format import decode


def wide_text(seed, length):
    return "".join(map(chr, random.Random(seed).choices(range(0x20000, 0x2A000), k=length)))


def test_a_final_report_is_whole_in_small_pieces_and_a_live_one_is_cut_to_one(rig):
    failed = sorted(random.Random(1).sample(range(4_000_000), 60_000))
    reporter = rig.start(4_000_000)
    rig.record([rig.failure(index, ValueError(wide_text(index, 300))) for index in failed[:300]])
    rig.record([rig.outcome(index, "failed") for index in failed[300:]])
    rig.now = 1
    reporter.tick()
    [live] = rig.sent
    reporter.close("failed")
    *others, copy, first = rig.sent[1:]
    final = decode(first.value, *(message.value for message in others))
    assert (live.key, first.key, copy.value) == ("taskiter.report", "taskiter.report", first.value)
    assert others[0].key == f"{copy.key}.1"
    assert max(len(json.dumps(message.value)) for message in rig.sent) <= 200_000
    assert first.value["counts"]["failed"] == 60_000
    assert list(final.failed_indexes()) == failed
    assert 0 < len(decode(live.value).failures) < len(final.failures)
