"""The tab of a task that runs only what has changed."""

import json

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.needs("chromium")


def test_what_ran_is_unchanged_and_is_removed_is_counted_and_listed(stack, viewer, command):
    documents = {f"doc-{n}": 1 for n in range(40)}
    stack.set_variable("documents", json.dumps(documents))
    first = stack.trigger("nightly").wait()
    documents = {key: version for key, version in documents.items() if key not in ("doc-3", "doc-30")}
    stack.set_variable("documents", json.dumps(documents | {"doc-7": 2, "new": 1}))
    second = stack.trigger("nightly").wait()
    for task in ("spread", "embed"):
        tab = viewer.tab(second, task)
        expect(tab.locator("#runs button")).to_have_text(["2 ran", "37 unchanged", "2 removed"])
        expect(tab.locator("#items .name")).to_have_text(["doc-7", "new"])
        tab.get_by_role("button", name="2 removed").click()
        expect(tab.locator("#items .pill")).to_have_text(["Removed"] * 2)
        assert sorted(tab.locator("#items .name").all_text_contents()) == ["doc-3", "doc-30"]
        assert "2 succeeded, 37 unchanged; 2 keys removed" in command("report", second, task)[1]

    tab = viewer.tab_in_airflow(second, "embed")
    tab.get_by_role("button", name="37 unchanged").click()
    tab.get_by_role("searchbox").fill("doc-12")
    viewer.page.keyboard.press("Enter")
    expect(tab.locator("#item-notes")).to_contain_text(f"This is its outcome from the run {first.run_id}")
    tab.get_by_role("link", name="Find it in that run").click()
    expect(tab.locator("#where")).to_contain_text(first.run_id)
    expect(tab.locator("#items .name")).to_have_text(["doc-12"])
    expect(tab.locator("#runs")).to_contain_text("no outcome from an earlier run")
