"""A task of a million items."""

import pytest
from playwright.sync_api import expect

from taskiter_conformance.proxy import Proxy

pytestmark = pytest.mark.needs("chromium")


def test_the_tab_opens_and_finds_an_index_in_a_few_requests_and_searches_a_few_segments_at_a_time(million, viewer):
    asked = []
    viewer.page.on("request", lambda request: "items.json" in request.url and asked.append(request.url))
    tab = viewer.tab(million, "load")
    expect(tab.locator("#items button")).to_have_text(["987654"])
    assert len(asked) == 1

    tab.get_by_role("searchbox").fill("765,432")
    tab.get_by_role("button", name="Open item 765432").click()
    expect(tab.locator("#item-parts section").last).to_have_text("Result2")
    expect(tab.locator("#item-log")).to_contain_text("load[765000] (batch of 5000): loading from 765000")
    expect(tab.locator("#item-log div")).to_have_count(1)
    tab.keyboard.press("Escape")

    tab.get_by_role("searchbox").fill("order 999999")
    expect(tab.locator("#items button")).to_have_text(["999999"])
    assert 10 < sum("999999" in address for address in asked) < 40


def test_an_item_is_read_in_a_few_requests_to_airflow(million, stack, command):
    with Proxy(stack.url) as proxy:
        code, text = command("item", million, "load", "987654", url=proxy.url)
        assert len(proxy.exchanges()) <= 10
    assert (code, text.splitlines()[0]) == (1, "load[987654] (order 987654)")
