"""The tab, inside Airflow's real UI in headless Chromium."""

import csv

import pytest
from playwright.sync_api import expect, sync_playwright

from taskiter_conformance.stack.processes import find_program
from taskiter_runner.report.rest import Task

DAGS = "dags/shown.py"
MARKUP = "<img src=x onerror=top.hacked=1>"

pytestmark = pytest.mark.needs("chromium")


@pytest.fixture
def page(dags):
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_program("chromium"))
        context = browser.new_context(viewport={"width": 1500, "height": 1200}, color_scheme="light")
        context.set_default_timeout(90_000)
        context.add_cookies([{"name": "_token", "value": dags.login("viewer"), "url": dags.url}])
        yield context.new_page()
        browser.close()


def test_the_tab_follows_a_run_and_finds_a_failed_item(dags, page, tmp_path):
    run = dags.trigger("shown", conf={"gate": str(tmp_path / "gate")})
    asked = []
    page.on("request", lambda request: request.frame != page.main_frame and asked.append(request.url))
    page.goto(f"{dags.url}/dags/shown/runs/{run.run_id}/tasks/greet/details")
    page.get_by_text("Items", exact=True).click()
    tab = page.frame_locator("iframe[title=Items]")
    rows = tab.locator("#failures tr")

    expect(tab.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "30")
    expect(tab.locator("#state")).to_have_text("Running")
    expect(rows).to_have_count(3)
    expect(rows.first.locator("td").nth(1)).to_have_text(MARKUP)
    tab.get_by_role("searchbox").fill("USER45")
    expect(rows).to_have_count(0)

    (tmp_path / "gate").touch()
    expect(tab.locator("#on-clear")).to_contain_text("the 6 failed items")
    expect(tab.locator("#state")).to_have_text("Failed")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text("ValueError cannot greet user45")
    expect(tab.locator("#throughput rect.failed").first).to_be_visible()
    expect(tab.locator("#latency rect:not(.hover)").first).to_be_visible()

    expect(tab.locator("#map i")).to_have_count(60)
    tab.locator("#map i").nth(5).hover()
    expect(tab.get_by_role("tooltip")).to_contain_text(f"Index 5 ({MARKUP}): failed")
    tab.locator("#map i").nth(5).click()
    expect(rows).to_contain_text(f"cannot greet {MARKUP}")
    assert tab.locator("img").count() == 0
    assert page.evaluate("window.hacked") is None

    with page.expect_download() as download:
        tab.get_by_text("Download CSV").click()
    table = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [row["index"] for row in table] == ["5", "15", "25", "35", "45", "55"]
    assert [row["label"] for row in table[:3]] == [MARKUP, "'=1+1", "user25"]

    expect(tab.locator("html")).not_to_have_class("dark")
    page.emulate_media(color_scheme="dark")
    expect(tab.locator("html")).to_have_class("dark")

    run.wait()
    page.goto(Task("shown", run.run_id, "plain").tab_address(dags.url))
    expect(tab.locator("#message")).to_have_text("This task doesn't iterate, so it has no items to show.")
    assert asked
    assert all(address.startswith(f"{dags.url}/taskiter/") for address in asked)
