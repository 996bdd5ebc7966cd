from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from taskiter_conformance.crm import Crm


@pytest.fixture(scope="module")
def crm(stack):
    return Crm(stack)


@pytest.fixture
def http():
    with httpx.Client(trust_env=False, timeout=60) as client:
        yield client


def test_cursors_lead_through_all_customers_and_some_are_lost(crm, http):
    account, ids, cursor = crm.account(customers=25, page_size=10, lost_every=10), [], ""
    while cursor is not None:
        page = http.get(f"{account.url}/customers", params={"cursor": cursor}).json()
        ids, cursor = ids + [customer["id"] for customer in page["customers"]], page["next"]
    assert ids == list(range(25))
    assert [each for each in ids if http.get(f"{account.url}/customers/{each}").is_error] == [5, 15]
    assert account.usage().items() >= {"pages": 3, "pages_before_first_call": 3, "connections": 1}.items()


def test_a_token_is_needed_and_expires(crm, http):
    account = crm.account(token_seconds=3600)

    def status_after_login():
        token = http.post(f"{account.url}/token").json()["token"]
        return http.get(f"{account.url}/customers/1", headers={"Authorization": f"Bearer {token}"}).status_code

    assert http.get(f"{account.url}/customers/1").status_code == 401
    assert status_after_login() == 200
    account.change(token_seconds=1e-6)
    assert status_after_login() == 401


def test_calls_above_the_cap_are_refused_until_it_is_raised(crm, stack, http):
    account = crm.account(cap=1, latency=3600)
    with ThreadPoolExecutor() as pool:
        pool.submit(httpx.get, f"{account.url}/customers/1", trust_env=False, timeout=1)
        stack.wait_until(lambda: account.usage()["most_at_once"])
    account.change(latency=0)
    assert http.get(f"{account.url}/customers/1").status_code == 429
    account.change(cap=2)
    assert http.get(f"{account.url}/customers/1").status_code == 200


def test_tokens_above_the_budget_are_refused_with_the_time_to_wait(crm, http):
    account = crm.account(budget=5, budget_seconds=3600)
    answers = [http.post(f"{account.url}/embeddings", json={"texts": [text]}) for text in ("a b c", "a b c", "a b")]
    assert [answer.status_code for answer in answers] == [200, 429, 200]
    assert 3000 < int(answers[1].headers["Retry-After"]) <= 3600
    assert account.usage().items() >= {"tokens": 5, "refused": 1}.items()
