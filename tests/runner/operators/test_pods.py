import json

DAGS = "dags/pods.py"


def test_each_item_finds_only_its_own_pod(run):
    pods = [json.loads((run.stack.home / f"{run.run_id}-{index}").read_text()) for index in (0, 1)]

    def found_by(selector):
        wanted = dict(term.split("=") for term in selector.split(",") if "!" not in term)
        return [index for index, pod in enumerate(pods) if wanted.items() <= pod["labels"].items()]

    assert [found_by(pod["selector"]) for pod in pods] == [[0], [1]]
    assert [(pod["labels"]["map_index"], pod["labels"]["taskiter_index"]) for pod in pods] == [("0", "0"), ("0", "1")]
