"""The tab of a task that is running, waiting or being cleared."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.needs("chromium")


def test_an_item_that_hangs_is_named_and_new_failures_leave_the_selection_alone(steer, viewer, command):
    run = steer("hanging")
    tab = viewer.tab(run, "hang")
    expect(tab.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "2997")
    expect(tab.locator("#items button")).to_have_text(["10"])
    summary = tab.locator("#causes summary", has_text="early")
    summary.click()
    tab.locator("#causes pre").evaluate("node => getSelection().selectAllChildren(node)")
    selected = tab.evaluate("String(getSelection())")
    assert selected.endswith("ValueError: early")

    run.say("more")
    expect(tab.locator("#causes summary")).to_have_count(2)
    expect(tab.locator("#items button")).to_have_text(["10", "2998", "2999"])
    assert tab.evaluate("String(getSelection())") == selected
    expect(summary).to_be_focused()

    expect(tab.locator("#running tr")).to_have_text([re.compile(r"1234job 1234\d")])
    expect(tab.locator("#figures")).to_contain_text("Time leftunknown")
    assert re.search(r"Running longest:\n.* s  hang\[1234\] \(job 1234\)", command("report", run, "hang")[1])
    run.stack.wait_until(lambda: "running longest: hang[1234] (job 1234) for" in run.log("hang"))
    tab.locator("#running button").click()
    expect(tab.locator("#item h1")).to_have_text("Runninghang[1234] (job 1234)")
    run.say("end")
    expect(tab.locator("#item-state")).to_have_text("Succeeded")


def test_a_cleared_task_is_followed_at_once_and_its_figures_count_what_is_kept(steer, admin):
    run = steer("resumed").wait()
    page = admin.page
    # Without its timer, only Airflow's own requests can make the tab look again.
    page.add_init_script(
        "if (frameElement) { const set = setTimeout;"
        "window.setTimeout = (f, ms) => ms < 10000 || top.timers ? set(f, ms) : 0 }"
    )
    tab = admin.tab_in_airflow(run, "resume")
    expect(tab.locator("#on-clear")).to_contain_text("the 67 failed items")
    clear_in_airflow(page)
    expect(tab.locator("#legend .kept")).to_contain_text("kept from earlier tries")
    page.evaluate("window.timers = true")
    expect(tab.locator("#legend .success")).to_have_text(re.compile(r"^([4-9]|\d\d) succeeded"))
    expect(tab.locator("#figures")).to_have_text(re.compile(r"Time leftabout (\d+ s|[1-3] min)"))

    run.mark("resume", "failed").wait()
    succeeded = run.xcom("resume", "taskiter.report")["counts"]["success"]
    assert 4 <= succeeded < 67
    expect(tab.locator("#on-clear")).to_contain_text(f"A clear runs at least the {67 - succeeded} unfinished items")
    tab.get_by_role("button", name="Unfinished").click()
    expect(tab.locator("#items button").first).to_have_text(str(30 * succeeded))


@pytest.mark.each_airflow
def test_items_without_an_outcome_are_named_and_a_try_that_is_cleared_keeps_its_figures(steer, viewer):
    run = steer("backing_off")
    tab = viewer.tab(run, "ship")
    expect(tab.locator("#retrying tr")).to_contain_text(["498order-498ConnectionError: the carrier is busy1"])
    expect(tab.locator("#legend")).to_have_text("498 succeeded0 failed2 running1 waiting for a retry499 waiting")
    tab.get_by_role("button", name="Unfinished").click()
    expect(tab.locator("#items tr")).to_contain_text(
        ["498Waiting for a retryorder-498", "499Runningorder-499", "500Runningorder-500", "501Unfinishedorder-501"]
    )
    tab.get_by_role("searchbox").fill("carrier")
    tab.keyboard.press("Enter")
    expect(tab.locator("#item-notes")).to_contain_text("its next attempt was due in")

    run.clear("ship").wait_for("ship", "running", try_number=2)
    tab = viewer.tab(run, "ship", "try=1")
    expect(tab.locator("#legend .success")).to_have_text("498 succeeded")
    expect(tab.locator("#state")).to_have_text("Stopped")
    expect(tab.get_by_label("Try", exact=True)).to_have_value("1")


def test_in_a_retry_over_a_source_an_item_that_hangs_is_running_and_only_checked_outcomes_are_kept(steer, viewer):
    tab = viewer.tab(steer("relisting"), "relisted")
    expect(tab.locator("#legend li")).to_have_text(
        ["2 kept from earlier tries", "0 succeeded", "0 failed", "1 running", re.compile("^3 stored earlier, kept if")]
    )
    expect(tab.locator("#done")).to_have_text("2")


def test_what_a_limit_a_pause_or_the_brake_holds_back_is_shown_by_value(steer, viewer):
    run = steer("held_back")
    for task, rows in {
        "limited": ["<b>acme</b>Limit 1/h3", "globexLimit 1/h3"],
        "paused": ["all itemsPaused task_concurrency is 0"],
        "braked": [re.compile("^revokedStopped .*stop_after.*2$")],
    }.items():
        expect(viewer.tab(run, task).locator("#waits tr")).to_contain_text(rows)
    tab = viewer.tab(run, "braked", "state=unfinished&search=revoked")
    expect(tab.locator("#items button")).to_have_text(["2", "3"])
    for task in ("limited", "paused"):
        run.mark(task, "failed")


def test_the_list_stays_as_it_is_for_its_reader_when_the_first_item_fails(steer, viewer):
    run = steer("late_failure")
    tab = viewer.tab(run, "late")
    expect(tab.locator("#items .pill")).to_have_text(["Succeeded", "Running"])
    tab.locator("#items button").last.focus()
    run.say("end")
    expect(tab.locator("#items .pill")).to_have_text(["Succeeded", "Failed"])
    expect(tab.locator("#items button").last).to_be_focused()
    tab.evaluate("document.activeElement.blur()")
    expect(tab.locator("#state")).to_have_text("Failed")
    expect(tab.locator("#states [aria-pressed=true]")).to_have_text("All")


def clear_in_airflow(page):
    page.get_by_role("button", name=re.compile("shift.c to clear|^Clear Task Instance$", re.IGNORECASE)).first.click()
    dialog = page.get_by_role("dialog")
    confirm = dialog.get_by_role("button", name="Confirm")
    expect(confirm).to_be_enabled()
    if (keep := dialog.get_by_text("Keep task state")).count():
        keep.click()
    confirm.click()


def test_back_returns_the_page_and_the_tab_together(steer, viewer):
    failed, fine = [run.wait() for run in (steer("again"), steer("again", "fixed"))]
    page, tab = viewer.page, viewer.tab_in_airflow(failed, "work")
    expect(tab.locator("#state")).to_have_text("Failed")
    page.evaluate("history.pushState(history.state, '')")  # A click in the grid replaces the latest entry.
    page.locator(f"a[href*='/runs/{fine.run_id}/tasks/work']").first.click()
    for move, run, state in [
        (None, fine, "Succeeded"),
        (page.go_back, failed, "Failed"),
        (page.go_forward, fine, "Succeeded"),
    ]:
        if move:
            move(wait_until="commit")
        expect(page).to_have_url(re.compile(f"/runs/{run.run_id}/tasks/work/plugin/taskiter"))
        expect(tab.locator("#where")).to_have_text(f"work in run {run.run_id}")
        expect(tab.locator("#state")).to_have_text(state)


def test_a_source_has_no_total_and_batches_and_an_adaptive_width_are_named(steer, viewer):
    run = steer("streaming")
    tab = viewer.tab(run, "stream")
    expect(tab.locator("header h1").first).to_have_text("Running30done of 40 items read so far · no total yet")
    expect(tab.locator("#legend .running")).to_have_text("1 batch running")
    expect(tab.locator("#about")).to_have_text(
        re.compile(r"\d+ batches of up to 10 at a time \(adaptive, at most 16\)")
    )
    expect(tab.locator("#width rect:not(.hover)").first).to_be_visible()
    expect(tab.locator("#figures")).not_to_contain_text("Time left")
    run.say("end")
    expect(tab.locator("header h1").first).to_have_text("Succeeded40of 40 items done")


@pytest.mark.each_airflow
def test_shares_that_run_in_turn_wait_and_are_cleared_later_add_up_truly(steer, viewer, stack):
    run = steer("serial")
    run.wait_for("serial__shares[1]", "up_for_retry")
    for number in (0, 2):
        run.wait_for(f"serial__shares[{number}]", "success")
    tab = viewer.tab(run, "serial")
    expect(tab.locator("#state")).to_have_text("Waiting")
    expect(tab.locator("#about")).to_have_text("3 shares · 5 at a time")
    expect(tab.locator("#done")).to_have_text("30")
    expect(tab.locator("#shares tr").first).to_have_text(re.compile(r"10 of 100[\d.]+ m?s$"))
    expect(tab.locator("#shares .pill")).to_have_text(["Succeeded", "Waiting for a retry", "Succeeded"])
    expect(tab.locator("#figures")).not_to_contain_text("left")
    expect(tab.locator("#items button")).to_have_text(["15"])

    for number in (0, 2):  # As if they had run 12 minutes ago.
        report = run.xcom(f"serial__shares[{number}]", "taskiter.report")
        report |= {name: report[name] - 720 for name in ("started_at", "updated_at")}
        address = f"{run.path}/taskInstances/serial__shares/xcomEntries/taskiter.report"
        stack.api("PATCH", address, json={"value": report, "map_index": number})
    run.say("fixed")
    run.clear("serial__shares[1]").wait()
    expect(tab.locator("#state")).to_have_text("Succeeded")
    expect(tab.locator("#figures")).to_have_text(re.compile(r"Took[\d.]+ m?s$"))
