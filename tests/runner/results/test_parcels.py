import json
import random

from taskiter_runner.core.packing import TooLarge
from taskiter_runner.storage.xcom_access import XComOwner, XComWriter


def test_a_value_that_is_refused_for_its_size_is_not_sent_again(server, ti):
    refused, value = [], {"values": random.Random(0).randbytes(20_000).hex()}

    def refuse(request):
        if len(text := json.dumps(getattr(request, "value", None))) > 25_000:
            refused.append(text)
            raise TooLarge

    server.before = refuse
    XComWriter(ti).put("taskiter.page.a.0", value, keep=())
    assert len(refused) == 1
    assert XComOwner("dag", "run", "producer").get("taskiter.page.a.0") == value
