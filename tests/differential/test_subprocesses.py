DAGS = ["dags/both_ways.py", "dags/subprocesses.py", "dags/greet.sh"]


def test_shell_commands_give_the_same_output(same):
    assert same("shells").results == {
        "classic": "['shells 0', 'from a file, item 1']",
        "decorated": "['a 0 decorated', 'b 1 decorated']",
    }


def test_other_interpreters_give_the_same_results(same):
    assert same("interpreters").results == {"external": "[(2, 4), (3, 9)]", "isolated": "[(6, True), (12, True)]"}
