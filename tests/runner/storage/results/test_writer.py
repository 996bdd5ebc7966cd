import json
import random

from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.core.packing import TooLarge
from taskiter_runner.storage.results import writer
from taskiter_runner.storage.results.reader import PartReader
from taskiter_runner.storage.xcom_access import XComOwner, XComWriter


def test_a_value_that_is_refused_for_its_size_is_not_sent_again(server, ti):
    refused, value = [], random.Random(0).randbytes(30_000).hex()

    def refuse(request):
        if len(text := json.dumps(getattr(request, "value", None))) > 25_000:
            refused.append(text)
            raise TooLarge

    server.before = refuse
    links = writer.store_block(XComWriter(ti), OutcomeBlock([0], values=[value]), "values")
    assert len(refused) == 1
    assert PartReader(links, lambda task, key: XComOwner("dag", "run", task).get(key), "values").text_of(0) == value
