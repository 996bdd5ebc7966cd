"""Dags whose items skip, fail, call back and emit assets."""

from airflow.sdk import Asset, AssetAlias, BaseNotifier, Metadata, task
from airflow.sdk.exceptions import AirflowSkipException
from both_ways import CALLBACKS, both_ways, collect, note, noting


class Announce(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, text):
        super().__init__()
        self.text = text

    def notify(self, context):
        note("notifier", self.text)


@task
def act(how, ti):
    if how == "skip":
        raise AirflowSkipException
    if how == "fail" or (how == "fail once" and ti.try_number == 1):
        raise ValueError(how)
    return None if how == "none" else how


@task
def child():
    pass


@both_ways()
def callbacks(over):
    hooks = {"pre_execute": noting("pre"), "post_execute": noting("post")}
    over(act.override(**CALLBACKS, **hooks, retries=1), how=["ok", "skip", "fail once", "fail"])
    over(act.override(task_id="announced", on_success_callback=Announce("item {{ ti.map_index }}")), how=["a", "b"])


@both_ways()
def skips(over):
    some = over(act.override(task_id="some"), how=["a", "skip", "c"])
    for rule in ("all_success", "none_skipped", "all_done_min_one_success", "none_failed"):
        some >> child.override(task_id=rule, trigger_rule=rule)()
    some >> act.override(task_id="mapped").expand(how=["a", "b"])
    act.override(task_id="mapped_over_it").expand(how=some)
    some >> child.override(task_id="teardown")().as_teardown()
    some.operator.dag.get_task("all_success") >> child.override(task_id="grandchild")()
    every = over(act.override(task_id="every"), how=["skip"])
    every >> child.override(task_id="after_every")()

    @task(trigger_rule="all_done", multiple_outputs=False)
    def results(values, ti):
        return {"values": list(values), "by index": ti.xcom_pull("some", map_indexes=range(4), default="gap")}

    results(some)


TABLE, LATEST = Asset("table"), AssetAlias("latest")


@both_ways()
def assets(over):
    @task(outlets=[TABLE, LATEST])
    def load(part, outlet_events):
        if part == "skipped":
            raise AirflowSkipException
        if part != "silent":
            outlet_events[TABLE].extra = {"part": part}
            outlet_events[LATEST].add(Asset("aliased"), extra={"part": part})

    @task(outlets=[Asset("yielded")])
    def describe(rows):
        yield Metadata(Asset("yielded"), {"rows": rows})

    over(load, part=["a", "silent", "skipped"])
    over(describe, rows=[1, 2])

    @task(outlets=[Asset("aliased")])
    def never():
        pass

    act("skip") >> never()


@both_ways()
def equal_events(over):
    over(act.override(outlets=[Asset("same")]), how=["a", "b"])


@both_ways()
def none_results(over):
    collect(over(act, how=["none", "b"]))


@both_ways()
def partial_failure(over):
    collect(over(act, how=["a", "fail"]))


@both_ways()
def counting_rules(over):
    over(act, how=["a", "fail"]) >> child.override(trigger_rule="one_success")()
