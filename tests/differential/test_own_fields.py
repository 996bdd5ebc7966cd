DAGS = ["dags/both_ways.py", "dags/own_fields.py"]


def test_callbacks_read_their_items_xcoms_and_what_they_push_can_be_pulled(same):
    assert same("callbacks_with_xcoms").results == {
        "fine": [["success", 0.5, 2], ["skipped", None, "skip"]],
        "failing": [["success", 0.25, 4], ["failed", None, 0]],
    }


def test_a_timeout_and_a_retry_policy_that_a_constructor_sets_apply_to_that_item(same):
    seen = same("limits_from_a_constructor")
    assert seen.states == {"work": "failed"}
    assert seen.notes == [["decided", True], ["started", 0], ["started", 100]]
