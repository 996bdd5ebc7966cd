"""The routes and the command, without a browser."""

import json
import re


def test_the_released_routes_answer_as_before(finished, get):
    overview = get("overview.json", finished, "talk").json()
    assert (overview["task_state"], overview["finished"], overview["shares"]) == ("success", True, [])
    assert (overview["notes"], overview["on_clear"]) == ([], "A clear runs all 20 items again.")
    assert overview["pace"].keys() == {
        "items_per_second",
        "seconds_left",
        "median_seconds",
        "p95_seconds",
        "p99_seconds",
    }
    assert [failure["index"] for failure in overview["report"]["failures"]] == [16, 17, 18, 19]
    table = get("failures.csv", finished, "talk")
    assert table.content.startswith(b"index,label,error,message,attempts,seconds\r\n16,,LookupError,no row 16,2,")
    assert table.headers["content-disposition"] == 'attachment; filename="talk-failures.csv"'
    assert get("overview.json", finished, "numbers").json()["report"] is None
    assert (
        get("failures.csv", finished, "numbers").status_code == get("overview.json", finished, "no").status_code == 404
    )


def test_bad_input_is_refused_with_its_cause(finished, get):
    assert (
        get("item.json", finished, "talk", index=20).json()["detail"].endswith("no item 20; its indexes are 0 to 19.")
    )
    for query in ({"state": "odd"}, {"limit": 10**6}, {"text": "x" * 2001}):
        assert get("items.json", finished, "talk", **query).status_code == 422
    for query in ({"first": 30}, {"last": -5}, {"start": 10**12}, {"text": "9" * 400}, {"text": "\\ (["}):
        assert get("items.json", finished, "talk", **query).json()["rows"] == []


def test_the_command_prints_an_item_by_index_key_or_label(finished, command, get):
    code, text = command("item", finished, "greet", "1001")
    assert code == 1
    assert text.startswith("greet[1001] (key u1001, room 12)\nState: failed\nTry: 1\nAttempts: 1\nTime: ")
    assert '"name": "room 12"' in text
    assert "ValueError: cannot greet room 12" in text
    assert command("item", finished, "greet", "u1001") == command("item", finished, "greet", "room 12") == (code, text)

    code, text = command("item", finished, "talk", "1", "--json")
    shown = {
        **get("item.json", finished, "talk", index=1).json(),
        "log": get("log.json", finished, "talk", index=1).json(),
    }
    assert (code, json.loads(text)) == (0, shown)
    assert "hunter" not in text
    assert "talk[1]: logged 1\n    continued 1" in command("item", finished, "talk", "1")[1]


def test_an_item_of_a_batch_or_a_group_says_why_it_was_skipped(finished, command):
    assert "Skipped because:\n  sold out" in command("item", finished, "chatter", "1")[1]
    text = command("item", finished, "checked", "0")[1]
    assert "Skipped because:\n  1 is too small" in text
    assert re.search(r"check: skipped in try 1, .*: 1 is too small\n  echo: skipped\n", text)


def test_the_command_says_why_it_finds_no_item(finished, command):
    for arguments, said in {
        ("greet", "twin"): "The items 1998, 1999 all have the label 'twin'; give an index.",
        ("greet", "2000"): "No stored item has the index, key or label '2000'.",
        ("greet", "12", "--by", "key"): "No stored item has the key '12'.",
        ("empty", "0"): "The input was empty, so the task was skipped.",
    }.items():
        assert command("item", finished, *arguments) == (2, f"taskiter item: {said}\n")
