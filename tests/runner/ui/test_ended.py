"""What the tab says of a task that has ended."""

import csv
import json
import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.needs("chromium")

MARKUP = "<img src=x onerror=top.hacked=1>"


def indexes(tab):
    return tab.locator("#items button")


def test_every_failure_is_found_and_downloaded_and_users_text_stays_text(finished, viewer, stack):
    asked = []
    viewer.page.on("request", lambda one: one.frame != viewer.page.main_frame and asked.append(one.url))
    tab = viewer.tab_in_airflow(finished, "greet")
    expect(tab.locator("#where")).to_have_text(f"greet in run {finished.run_id}")
    expect(tab.locator("#on-clear")).to_contain_text("the 1,500 failed items")
    expect(tab.locator("#throughput rect.failed").first).to_be_visible()
    expect(tab.locator("#latency rect:not(.hover)").first).to_be_visible()
    expect(tab.locator("#items tr").nth(3)).to_contain_text(f"u5 · {MARKUP}")
    tab.get_by_role("searchbox").fill("CANNOT user1997")
    expect(indexes(tab)).to_have_text(["1997"])
    expect(tab.locator("#items tr")).to_contain_text("ValueError cannot greet user1997")

    with viewer.page.expect_download() as download:
        tab.get_by_text("Download CSV").click()
    stored = download.value.path().read_bytes()
    assert stored.startswith(b"\xef\xbb\xbf")
    table = list(csv.DictReader(stored.decode("utf-8-sig").splitlines()))
    assert [(row["index"], row["key"]) for row in table] == [(str(n), f"u{n}") for n in range(2000) if n % 4]
    assert all(row["label"] and row["error"] == "ValueError" and row["message"] for row in table)
    assert [row["label"] for row in table[3:9]] == [MARKUP, "'=1+1", "山田太郎", "Émile", "a;'=1+1", "-5"]
    assert [row["index"] for row in table if row["note"]] == ["6", "10"]
    with viewer.page.expect_download() as download:
        tab.get_by_role("link", name="JSON").click()
    exact = list(map(json.loads, download.value.path().read_text().splitlines()))
    assert (len(exact), exact[4]["label"]) == (1500, "=1+1")

    tab.get_by_role("searchbox").fill("onerror")
    expect(indexes(tab)).to_have_text(["5"])
    indexes(tab).click()
    expect(tab.locator("#item-name")).to_have_text(f"greet[5] (key u5, {MARKUP})")
    expect(tab.locator("#item-log-caption")).to_have_text("try 1")
    assert (tab.locator("img").count(), viewer.page.evaluate("window.hacked")) == (0, None)

    viewer.page.emulate_media(color_scheme="dark")
    expect(tab.locator("html")).to_have_class("dark")
    assert asked
    assert all(address.startswith(f"{stack.url}/taskiter/") for address in asked)


def test_the_list_is_filtered_searched_and_paged(finished, viewer):
    tab = viewer.tab(finished, "greet")
    failed = [str(n) for n in range(100) if n % 4]
    expect(indexes(tab)).to_have_text(failed[:25])
    tab.get_by_role("button", name="Next").click()
    expect(indexes(tab)).to_have_text(failed[25:50])
    tab.get_by_role("button", name="Previous").click()
    expect(indexes(tab)).to_have_text(failed[:25])
    for text, found in {
        "u1996": ["1996"],
        "éMILE": ["9"],
        "山田": ["7"],
        "greet[1,5]": [],
        "greet[15]": ["15"],
    }.items():
        tab.get_by_role("searchbox").fill(text)
        expect(indexes(tab)).to_have_text(found)
    tab.get_by_role("searchbox").fill("112")
    expect(indexes(tab)).to_have_text(["112", "1112", *map(str, range(1120, 1130))])
    tab.get_by_role("button", name="Succeeded").click()
    expect(indexes(tab)).to_have_text(["112", "1112", "1120", "1124", "1128"])
    tab.get_by_role("searchbox").fill("")
    tab.get_by_role("button", name="Unfinished").click()
    expect(tab.locator("#items-status")).to_have_text("No unfinished items.")


def test_a_square_opens_its_items(finished, viewer):
    tab = viewer.tab(finished, "greet")
    tab.locator("#map i").nth(900).click()
    expect(indexes(tab)).to_have_text(["1801"])
    tab.get_by_role("button", name="All", exact=True).click()
    expect(indexes(tab)).to_have_text(["1800", "1801"])
    tab = viewer.tab(finished, "talk")
    tab.locator("#map i").nth(2).hover()
    expect(tab.get_by_role("tooltip")).to_have_text("Index 2: skipped")
    tab.locator("#map i").nth(2).click()
    expect(tab.locator("#item h1")).to_have_text("Skippedtalk[2]")
    expect(tab.locator("#item-parts section").first).to_have_text("Skipped becauseit has opted out")


def test_causes_tell_fields_apart_but_not_ids_and_keep_the_frames_of_a_long_message(finished, viewer):
    tab = viewer.tab(finished, "causes")
    causes = tab.locator("#causes summary")
    told = [
        "30KeyError 'phone'f",
        "10KeyError 7and similar",
        "9KeyError 'zip'f",
        "1KeyError 'email'f",
        "1ConnectionError",
    ]
    expect(causes).to_contain_text(told)
    expect(causes).to_have_count(5)
    causes.nth(4).click()
    frames = re.compile(r'finished.py", line \d+, in causes.*\nConnectionError: the service answered <body>', re.DOTALL)
    expect(tab.locator("#causes details[open] pre")).to_have_text(frames)
    causes.nth(2).click()
    tab.get_by_role("button", name="List these items").first.click()
    expect(indexes(tab)).to_have_text([str(n) for n in range(31, 40)])


@pytest.mark.each_airflow
def test_an_items_page_has_its_input_its_result_or_error_and_only_its_own_log_lines(finished, viewer):
    tab = viewer.tab(finished, "talk")
    tab.locator("#map i").nth(1).click()
    lines = tab.locator("#item-log div > :last-child")
    expect(lines).to_have_count(3)
    assert set(lines.all_text_contents()) == {
        "talk[1]: printed 1",
        "talk[1]: second line 1",
        "talk[1]: logged 1\n  continued 1",
    }
    parts = tab.locator("#item-parts section")
    expect(parts).to_contain_text(['Input{ "n": 1, "login": { "user": "ann", "password": "***" } }', "Result"])
    for shown in ('"pair": [ 1, "<b>bold</b>" ]', "2030-01-02", '"api_key": "***"'):
        expect(parts.last).to_contain_text(shown)

    tab.keyboard.press("Escape")
    tab.locator("#map i").nth(3).click()
    expect(tab.locator("#item-notes")).to_have_text("Its result is not shown: it holds a secret.")
    assert "fish-3" not in tab.content()

    tab.keyboard.press("Escape")
    tab.locator("#map i").nth(19).click()
    expect(tab.locator("#item-facts")).to_have_text(re.compile(r"Try1Attempts2Time\d"))
    expect(parts.first).to_have_text(re.compile(r"ErrorTraceback.*in talk.*LookupError: no row 19$", re.DOTALL))
    expect(lines.filter(has_text="it went wrong").first).to_contain_text("ValueError: invalid literal")
    expect(lines.filter(has_text="talk[19]: ValueError: invalid literal")).to_have_count(2)


def test_the_list_and_an_items_page_work_by_keyboard(finished, viewer):
    tab = viewer.tab(finished, "greet")
    expect(indexes(tab)).to_have_count(25)
    tab.keyboard.type("/twin")
    expect(indexes(tab)).to_have_text(["1998", "1999"])
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        tab.keyboard.press(key)
    expect(tab.locator("#item-name")).to_have_text("greet[1999] (key u1999, twin)")
    expect(tab.get_by_role("button", name="All items")).to_be_focused()
    tab.keyboard.press("Escape")
    expect(indexes(tab).last).to_be_focused()
    for key in ("ArrowUp", "ArrowUp", "Shift+Tab", "Space"):
        tab.keyboard.press(key)
    expect(tab.locator("#items-status")).to_have_text("No unfinished item matches.")


def test_a_key_that_is_pressed_while_typing_acts_on_the_new_search(finished, viewer):
    tab = viewer.tab(finished, "greet")
    expect(indexes(tab)).to_have_count(25)
    for keys, name in {("ArrowDown", "Enter"): "twin", ("Enter",): "Émile"}.items():
        tab.get_by_role("searchbox").fill(name)
        for key in keys:
            tab.keyboard.press(key)
        expect(tab.locator("#item-name")).to_contain_text(name)
        tab.keyboard.press("Escape")


def test_an_exact_key_comes_first_and_long_keys_and_long_errors_are_found(finished, viewer, command):
    tab = viewer.tab(finished, "lookup", "search=7")
    matches = len({7, *(at for at in range(19_999) if "7" in str(19_998 - at))})
    expect(tab.locator("#matches")).to_have_text(f"{matches:,} matches")
    assert indexes(tab).all_text_contents()[:3] == ["19991", "7", "1"]
    tab.get_by_role("button", name="Next").click()
    expect(tab.locator("#page")).to_have_text("Page 2")
    expect(indexes(tab)).to_have_count(25)

    tab.get_by_role("searchbox").fill("quota exhausted")
    tab.keyboard.press("Enter")
    expect(tab.locator("#item-name")).to_have_text("lookup[18764] (key 1234)")
    expect(tab.locator("#item-parts")).to_contain_text("<div> quota exhausted </div>")
    tab.keyboard.press("Escape")

    tab.set_viewport_size({"width": 768, "height": 800})
    tab.get_by_role("searchbox").fill(key := "k" * 250 + "/and-the-end.pdf")
    expect(indexes(tab)).to_have_text(["19999"])
    expect(tab.locator("#error-heading")).to_be_hidden()
    name = tab.locator("#items .name").bounding_box()
    assert name["width"] > 300 and name["height"] < 60
    assert command("item", finished, "lookup", key)[1].startswith("lookup[19999]")


@pytest.mark.each_airflow
def test_a_search_a_filter_and_an_item_have_addresses_in_airflows_page(finished, viewer):
    page, tab = viewer.page, viewer.tab_in_airflow(finished, "greet")
    expect(indexes(tab)).to_have_count(25)
    tab.get_by_role("button", name="Succeeded").click()
    for typed in ("user19", "user199"):
        tab.get_by_role("searchbox").fill(typed)
        expect(page).to_have_url(re.compile(f"#state=success&search={typed}$"))
    expect(indexes(tab)).to_have_text(["1992", "1996"])
    indexes(tab).last.click()
    tab.locator("#item").get_by_role("button", name="Copy link").click()
    expect(tab.locator("#item-copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == page.url

    page.reload()
    expect(tab.locator("#item-name")).to_have_text("greet[1996] (key u1996, user1996)")
    page.go_back(wait_until="commit")
    expect(tab.locator("#item")).to_be_hidden()
    expect(indexes(tab)).to_have_text(["1992", "1996"])
    page.go_back(wait_until="commit")
    expect(tab.get_by_role("searchbox")).to_have_value("")
    expect(indexes(tab)).to_have_text([str(n) for n in range(0, 100, 4)])
    page.go_forward(wait_until="commit")
    expect(tab.get_by_role("searchbox")).to_have_value("user199")

    tab.locator("#map i").nth(900).click()
    tab.locator("#copy").evaluate("() => Object.defineProperty(navigator, 'clipboard', {})")  # As without TLS.
    tab.locator("#copy").click()
    expect(tab.locator("#copy")).to_have_text("Copied")
    place = page.evaluate("navigator.clipboard.readText()").partition("#")[2]
    expect(indexes(viewer.tab(finished, "greet", place))).to_have_text(["1801"])
    expect(viewer.tab(finished, "greet", "try=9").get_by_role("alert")).to_contain_text("has had no try 9")
    expect(viewer.tab(finished, "greet", "item=5000&state=x&first=y").locator("#item")).to_contain_text("no item 5000")


@pytest.mark.each_airflow
def test_values_show_as_people_would_write_them(finished, viewer, is_remote):
    tab = viewer.tab(finished, "text", "item=0")
    expect(tab.locator("#item-parts pre").last).to_have_text(
        '{ "max_tokens": 512, "secretary": "Ann", "token": "***", "at": "2030-01-02T03:04:00+00:00" }'
    )
    expect(tab.locator("#item-notes")).to_contain_text('ItemPolicy(keep_inputs="all") keeps the whole')
    tab = viewer.tab(finished, "japanese", "item=0")
    if is_remote:
        expect(tab.locator("#item-notes")).to_contain_text("the XCom backend keeps it where REST can't read")
    else:
        expect(tab.locator("#item-parts pre").last).to_have_text(re.compile(r'^"[^"]{11400}"$'))


@pytest.mark.each_airflow
def test_an_items_own_line_is_kept_in_the_long_log_of_its_batch(finished, viewer, stack, is_remote):
    tab = viewer.tab(finished, "chatter", "item=500")
    expect(tab.locator("#item-log mark")).to_have_text("chatter[0] (batch of 1000): pricing sku-500")
    assert bool(list(stack.home.glob("remote-logs/dag_id=finished/*/task_id=chatter/*"))) == is_remote


def test_an_error_that_is_no_items_is_shown(finished, viewer):
    expect(viewer.tab(finished, "cut_short").locator("#error")).to_contain_text("ConnectionError: page 2 did not come")
    tab = viewer.tab(finished, "endless")
    expect(tab.locator("#error")).to_contain_text("execution_timeout")
    expect(tab.locator("#items .name")).to_have_text(["{'n': 0}", "{'n': 1}"])


def test_tolerated_failures_are_called_that(finished, viewer):
    tab = viewer.tab(finished, "talk")
    expect(tab.locator("#state")).to_have_text("Succeeded")
    expect(tab.locator("#legend .failed")).to_have_text("4 failed and tolerated")
    expect(viewer.tab(finished, "greet").locator("#legend .failed")).to_have_text("1,500 failed")


def test_a_task_without_items_says_what_happened(finished, viewer, steer):
    for task, said in {
        "empty": "The input was empty, so the task was skipped.",
        "unreadable": "This try ended before its first item. TypeError: can't iterate over the argument 'n', "
        "which is of type int; pass a list or a dict",
        "after": "This task did not run, as an upstream task failed.",
        "numbers": "There are no items to show: this task doesn't iterate, or its XComs have been deleted.",
    }.items():
        expect(viewer.tab(finished, task).locator("#message")).to_have_text(said)
    tab = viewer.tab(finished, "few")
    expect(tab.locator("#shares tr")).to_have_count(2)
    number = tab.locator("#shares tr", has_text="empty").get_by_role("link").text_content()
    expect(viewer.tab(finished, "few__shares", map_index=number).locator("#message")).to_contain_text("share is empty")

    run = steer("hanging", held=True)
    expect(viewer.tab(run, "hang").locator("#message")).to_contain_text("This try hasn't started.")
    for state, said in {"success": "was marked as a success", "failed": "was marked as failed"}.items():
        run.mark("hang", state)
        expect(viewer.tab(run, "hang").locator("#message")).to_contain_text(said)
