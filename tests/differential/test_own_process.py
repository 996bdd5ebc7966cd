DAGS = ["dags/both_ways.py", "dags/own_process.py"]


def test_each_item_has_its_own_variables_directory_context_and_cluster(same):
    each = repr([[None, index, *[folder] * 4] for index, folder in enumerate(["/usr", "/etc"])])
    expected = {"threads": each, "loop": each, "worker": each, "cluster": repr([["a", "a"], ["b", "b"]])}
    assert same("own_process").results == expected
