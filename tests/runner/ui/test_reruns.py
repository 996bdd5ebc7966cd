"""Running items again from the tab, and reading the tries before."""

import json
import re

import httpx
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.needs("chromium")


def confirm(visitor, tab, run, task, said):
    """Check what the dialog says will run, let it, and wait for that."""
    tries = run.tries[task]
    for each in said:
        expect(tab.locator("#plan")).to_contain_text(each)
    assert run.tries[task] == tries
    with visitor.page.expect_event("load"):
        tab.locator("#confirm").click()
    run.wait_for(task, "success", "failed", try_number=tries + 1).wait()


def test_an_item_a_selection_and_the_failures_are_rerun_and_earlier_tries_stay_readable(steer, admin, viewer, command):
    run = steer("again").wait()
    assert run.calls() == list(range(10))
    colleagues = viewer.tab(run, "work", "item=4")
    expect(colleagues.locator("#item-parts")).to_contain_text("broken in try 1")
    tab = admin.tab(run, "work")
    tab.get_by_role("button", name="Open item 4").first.click()
    tab.get_by_role("button", name="Rerun this item").click()
    confirm(admin, tab, run, "work", ["1 item of work will run again: work[4] (row 4), failed", "Also cleared: total"])
    assert run.calls() == [4]
    expect(colleagues.locator("#item-parts")).to_contain_text("broken in try 2")
    expect(colleagues.locator("#item-log")).to_contain_text("working in try 2")

    run.say("fixed")
    tab = admin.tab(run, "work")
    expect(tab.locator("#about")).to_contain_text("Try 2")
    tab.get_by_role("button", name="All", exact=True).click()
    for index in (0, 8):
        tab.get_by_label(f"Select item {index}").check()
    tab.get_by_role("button", name="Rerun 2 selected").click()
    tab.get_by_label("Clear downstream tasks too").uncheck()
    expect(tab.locator("#plan")).to_have_text(re.compile(r"2 items.*has changed.$", re.DOTALL))
    confirm(admin, tab, run, "work", ["work[0] (row 0), success", "work[8] (row 8), failed"])
    assert run.calls() == [0, 8]

    tab = admin.tab_in_airflow(run, "work")
    tab.get_by_role("button", name="Rerun failed").click()
    expect(tab.locator("#plan")).to_contain_text("2 items of work will run again")
    admin.page.route("**/rerun.json*", lambda route: (route.fetch(), route.abort()), times=1)
    tab.locator("#confirm").click()
    expect(tab.locator("#plan")).to_contain_text("The answer was lost, but the rerun has begun")
    with admin.page.expect_event("load"):
        tab.locator("#cancel").click()
    run.wait_for("work", "success", try_number=4).wait()
    assert (run.calls(), run.xcom("total")) == ([3, 4], 45)
    expect(tab.locator("#state")).to_have_text("Succeeded")

    tab.get_by_label("Try", exact=True).select_option("2")
    expect(tab.locator("#state")).to_have_text("Failed")
    expect(admin.page).to_have_url(re.compile("#try=2$"))
    expect(tab.locator("#items .error")).to_have_text([f"ValueError broken in try {n}" for n in (1, 2, 1)])
    tab.locator("#items button").nth(1).click()
    expect(tab.locator("#item-parts")).to_contain_text("ValueError: broken in try 2")
    expect(tab.locator("#item-log")).to_contain_text("work[4] (row 4): working in try 2")
    expect(tab.locator("#rerun-item")).to_be_hidden()
    assert "3 failed" in command("report", run, "work", "--try", "1")[1]
    code, text = command("item", run, "work", "row 4", "--try", "1", "--json")
    assert (code, json.loads(text)["error_message"]) == (1, "broken in try 1")
    assert "has had no try 9" in command("report", run, "work", "--try", "9")[1]
    assert "working in try 1" in command("item", run, "work", "5")[1]


def test_a_failed_spread_task_links_to_what_must_be_cleared_and_reruns_its_failures(steer, admin):
    run = steer("spread_again").wait()
    run.calls()
    run.clear("work").wait_for("work", "failed", try_number=2).wait()
    tab = admin.tab_in_airflow(run, "work")
    expect(tab.locator("#notes")).to_contain_text("Clearing work alone runs no item.")
    expect(tab.locator("#to-clear a")).to_have_text(["work__shares[1]", "work__shares[2]", "the list of shares"])
    tab.get_by_role("link", name="work__shares[2]").click()
    expect(admin.page).to_have_url(re.compile("/tasks/work__shares/mapped/2/plugin/taskiter"))
    expect(tab.locator("#where")).to_contain_text("work__shares[2] in run")
    expect(tab.locator("#items button")).to_have_text(["2"])

    run.say("fixed")
    tab = admin.tab(run, "work")
    expect(tab.locator("#items button")).to_have_text(["1", "2", "3"])
    tab.get_by_role("button", name="Rerun failed").click()
    expect(tab.locator("#plan")).to_have_text(re.compile(r"3 items.*has changed.$", re.DOTALL))
    confirm(admin, tab, run, "work", ["3 items of work will run again"])
    assert (run.calls(), run.state) == ([3, 4, 8], "success")
    expect(tab.locator("#legend")).to_have_text("6 kept from earlier tries3 succeeded0 failed")
    tab.get_by_label("Try", exact=True).select_option("1")
    expect(tab.locator("#legend")).to_have_text("6 succeeded3 failed")
    expect(tab.locator("#items .error")).to_have_text(["ValueError broken in try 1"] * 3)


@pytest.mark.each_airflow
def test_a_group_shows_its_steps_and_an_item_is_rerun_from_one(steer, admin):
    run = steer("grouped").wait()
    run.calls()
    tab = admin.tab(run, "index")
    steps = tab.locator("#steps .step")
    expect(steps).to_contain_text(["download", "split", "embed", "4 succeeded, 1 failed"])
    expect(tab.locator(".step.bottleneck")).to_have_text(re.compile(r"embed.*5 succeeded.*/s · \d+ ms a call1 wide"))
    expect(tab.locator("#steps path")).to_have_count(4)
    for width, axis in {1280: "x", 600: "y"}.items():
        tab.set_viewport_size({"width": width, "height": 800})
        expect(tab.locator("#steps.down")).to_have_count(int(axis == "y"))
        places = [each.bounding_box()[axis] for each in steps.all()]
        assert places == sorted(set(places))

    tab.get_by_role("button", name="1 failed").click()
    expect(tab.locator("#filter")).to_have_text("Failed at store \u00d7")
    expect(tab.locator("#items .error")).to_have_text(["store: ValueError the index is read-only"])
    tab.locator("#items button").click()
    expect(tab.locator("#item-steps tr")).to_contain_text(
        ["downloadSucceeded", "splitSucceeded", re.compile(r"embedSucceeded\d+ ms"), "the index is read-only"]
    )
    run.say("fixed")
    tab.get_by_role("button", name="Rerun from the step embed").click()
    confirm(admin, tab, run, "index", ["1 item of index will run again, from the step embed"])
    assert (run.calls(), run.state) == ([22, 32], "success")


def test_the_dialog_warns_fits_the_window_starts_afresh_and_cannot_be_left_while_it_clears(steer, admin, stack):
    run = steer("resumed").wait()
    run.mark("resume", "success")
    page, tab = admin.page, admin.tab_in_airflow(run, "resume")
    tab.get_by_label("Select the items on this page").check()
    tab.get_by_role("button", name="Next").click()
    tab.get_by_role("button", name="Deselect item 30", exact=True).click()
    expect(tab.locator("#selection")).to_contain_text("24 items selected: 0 \u00d760 \u00d7")
    tab.get_by_role("button", name="Rerun 24 selected").click()
    expect(tab.locator("#warnings")).to_contain_text("It will turn failed for the 43 failed items that this leaves")
    expect(tab.locator("#confirm")).to_be_in_viewport(ratio=1)
    tab.get_by_label("Clear downstream tasks too").uncheck()
    tab.locator("#cancel").click()
    tab.get_by_role("button", name="Clear selection").click()
    expect(tab.locator("#selection")).to_be_hidden()

    stack.api("PATCH", "/dags/resumed", json={"is_paused": True})
    try:
        tab.get_by_role("button", name="Rerun failed").click()
        expect(tab.locator("#warnings")).to_contain_text("The Dag is paused")
    finally:
        stack.api("PATCH", "/dags/resumed", json={"is_paused": False})
    expect(tab.get_by_label("Clear downstream tasks too")).to_be_checked()

    held = []
    page.route("**/rerun.json*", lambda route: held.append(route))
    tab.locator("#confirm").click()
    expect(tab.locator("#cancel")).to_be_disabled()
    for _ in range(3):
        page.keyboard.press("Escape")
    expect(tab.locator("#plan")).to_be_visible()
    expect(tab.locator("#plan")).to_contain_text("Clearing…")
    tab.locator("#plan").evaluate("() => { const set = setTimeout; window.setTimeout = (f, ms) => set(f, ms / 20) }")
    held[0].abort()
    expect(tab.locator("#plan")).to_contain_text("the rerun has not begun: nothing was cleared")
    assert run.tries["resume"] == 1


def test_only_a_confirmed_post_from_the_tab_by_a_user_who_may_clear_changes_anything(finished, stack, viewer):
    def ask(method="POST", user="admin", headers=None, **body):
        address = f"{stack.url}/taskiter/dags/finished/rerun.json?run_id={finished.run_id}&task_id=causes&failed=true"
        headers = {"Cookie": f"_token={stack.login(user)}", **({"X-Taskiter": "1"} if headers is None else headers)}
        return httpx.request(
            method, address, json={"failed": True, **body}, headers=headers, timeout=60, trust_env=False
        )

    before = finished.instances["causes"]["id"]
    digest = ask().json()["confirm"]
    assert ask("GET", confirm=digest).status_code == 404
    assert ask(user="viewer", confirm=digest).status_code == 403
    assert ask(headers={}, confirm=digest).status_code == 403
    for elsewhere in ({"Origin": "http://127.0.0.1:1"}, {"Sec-Fetch-Site": "same-site"}):
        assert ask(headers={"X-Taskiter": "1", **elsewhere}, confirm=digest).status_code == 403
    assert ask(headers={"X-Taskiter": "1", "Origin": stack.url}).status_code == 200
    assert ask(failed=False, indexes=[3], confirm=digest).status_code == 409
    assert "no record of an item 51" in ask(indexes=[51]).json()["detail"]
    assert ask(failed=False).status_code == 422
    assert finished.instances["causes"]["id"] == before

    with viewer.page.expect_response("**/permissions.json"):
        tab = viewer.tab(finished, "causes")
    expect(tab.locator("#items tr")).to_have_count(25)
    expect(tab.get_by_role("button", name="Rerun")).to_have_count(0)
    expect(tab.get_by_role("checkbox")).to_have_count(0)
