from taskiter_conformance.stack import in_dag_file

DAGS = "dags/both_ways.py"


if in_dag_file():
    # A Dag whose code counts on having a process to itself.

    import asyncio
    import os
    import subprocess
    import time
    from concurrent.futures import ThreadPoolExecutor

    from airflow.sdk import get_current_context, task
    from both_ways import both_ways, collect

    from taskiter_runner import ItemPolicy

    def change(folder):
        before = os.environ.get("DEPLOY_PROFILE")
        os.environ["DEPLOY_PROFILE"] = folder
        os.chdir(folder)
        return before

    def look():
        with ThreadPoolExecutor(1) as pool:
            index = pool.submit(lambda: get_current_context()["ti"].map_index).result()
        in_child = subprocess.check_output("echo $DEPLOY_PROFILE; pwd -P", shell=True, text=True).split()
        return [index, os.environ["DEPLOY_PROFILE"], os.getcwd(), *in_child]

    def deploy(folder):
        before = change(folder)
        time.sleep(0.2)
        return [before, *look()]

    async def adeploy(folder):
        before = change(folder)
        await asyncio.sleep(0.2)
        return [before, *look()]

    def cluster(name):
        from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
        from kubernetes.client import ApiClient

        config = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": f"http://127.0.0.1:1/{name}"}}],
        }
        hooked = KubernetesHook(conn_id=None, config_dict=config).get_conn()
        time.sleep(0.2)
        return [each.configuration.host.rpartition("/")[2] for each in (hooked, ApiClient())]

    async def acluster(name):
        return await asyncio.to_thread(cluster, name)

    @both_ways()
    def own_process(over):
        is_iterated, folders = over.method == "iterate", ["/usr", "/etc"]
        wide = {"task_concurrency": 2} if is_iterated else {}
        one_worker = {"task_concurrency": 1, "item_policy": ItemPolicy(run_in="process")} if is_iterated else {}
        collect(
            over(task(deploy, task_id="threads", **wide), folder=folders),
            over(task(adeploy, task_id="loop", **wide), folder=folders),
            over(task(deploy, task_id="worker", **one_worker), folder=folders),
            over(task(cluster, **wide), name=["a", "b"]),
            over(task(acluster, **wide), name=["a", "b"]),
            over(task(cluster, task_id="cluster_in_worker", **one_worker), name=["a", "b"]),
        )


def test_each_item_has_its_own_variables_directory_context_and_cluster(same):
    each = repr([[None, index, *[folder] * 4] for index, folder in enumerate(["/usr", "/etc"])])
    clusters = dict.fromkeys(["cluster", "acluster", "cluster_in_worker"], repr([["a", "a"], ["b", "b"]]))
    assert same("own_process").results == {"threads": each, "loop": each, "worker": each, **clusters}
