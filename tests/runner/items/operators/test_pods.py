import json

from taskiter_conformance.stack import in_dag_file

if in_dag_file():
    # A Dag that builds pods with the real provider, and sends them nowhere.

    import json
    import os
    from pathlib import Path
    from types import SimpleNamespace

    from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
    from airflow.sdk import dag, task_group

    @dag
    def each_item_finds_only_its_own_pod():
        class BuildsOnly(KubernetesPodOperator):
            hook = SimpleNamespace(is_in_cluster=False)

            def execute(self, context):
                labels = self.build_pod_request_obj(context).metadata.labels
                pod = {"labels": labels, "selector": self._build_find_pod_label_selector(context)}
                Path(os.environ["AIRFLOW_HOME"], f"{context['run_id']}-{context['ti'].index}").write_text(
                    json.dumps(pod)
                )

        @task_group
        def group(n):
            BuildsOnly.partial(task_id="pod", image="busybox", namespace="tests").iterate(arguments=[["a"], ["b"]])

        group.expand(n=[0])

    each_item_finds_only_its_own_pod()


def test_each_item_finds_only_its_own_pod(run):
    pods = [json.loads((run.stack.home / f"{run.run_id}-{index}").read_text()) for index in (0, 1)]

    def found_by(selector):
        wanted = dict(term.split("=") for term in selector.split(",") if "!" not in term)
        return [index for index, pod in enumerate(pods) if wanted.items() <= pod["labels"].items()]

    assert [found_by(pod["selector"]) for pod in pods] == [[0], [1]]
    assert [(pod["labels"]["map_index"], pod["labels"]["taskiter_index"]) for pod in pods] == [("0", "0"), ("0", "1")]
