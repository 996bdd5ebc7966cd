DAGS = ["dags/both_ways.py", "dags/own_process.py"]


def test_each_item_has_its_own_variables_directory_context_and_cluster(same):
    each = repr([[None, index, *[folder] * 4] for index, folder in enumerate(["/usr", "/etc"])])
    clusters = dict.fromkeys(["cluster", "acluster", "cluster_in_worker"], repr([["a", "a"], ["b", "b"]]))
    assert same("own_process").results == {"threads": each, "loop": each, "worker": each, **clusters}
