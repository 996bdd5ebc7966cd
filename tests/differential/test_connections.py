DAGS = ["dags/both_ways.py", "dags/connections.py"]


def test_the_retry_of_an_item_whose_connection_died_gets_a_new_one(runs):
    expanded, iterated = runs("dead_connection_expand"), runs("dead_connection_iterate")
    assert expanded.xcom("results") == {"thread": "[1, 2]"}
    assert iterated.xcom("results") == dict.fromkeys(["thread", "timed", "process", "batch"], "[1, 2]")
    assert set(iterated.states.values()) == {"success"}


def test_a_read_that_times_out_is_neither_taken_for_complete_nor_sent_again(runs):
    for method, tasks in [("expand", ["thread"]), ("iterate", ["loop", "process", "thread"])]:
        run = runs(f"stalled_stream_{method}")
        assert set(run.states.values()) == {"failed"}
        notes = (run.stack.home / f"notes-{run.run_id}").read_text().splitlines()
        assert sorted(notes) == [f'["{task}", "sent"]' for task in tasks]
