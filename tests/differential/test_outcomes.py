from taskiter_conformance.stack import in_dag_file

DAGS = "dags/both_ways.py"


if in_dag_file():
    # Dags whose items skip, fail, call back and emit assets.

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


def test_hooks_and_callbacks_run_for_each_item(same):
    seen = same("callbacks")
    events = [[event for *item, event in seen.notes if item == ["act", index]] for index in range(4)]
    assert events == [
        ["execute", "post", "pre", "success"],
        ["execute", "pre", "skipped"],
        ["execute", "execute", "post", "pre", "pre", "retry", "success"],
        ["execute", "execute", "failure", "pre", "pre", "retry"],
    ]
    assert [note[1] for note in seen.notes if note[0] == "notifier"] == ["item 0", "item 1"]


if in_dag_file():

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


def test_a_skipped_item_skips_the_same_children_and_they_stay_skipped_when_cleared(same):
    seen = same("skips")
    skipped = {"all_success", "none_skipped", "all_done_min_one_success", "grandchild", "every", "after_every"}
    skipped |= {"mapped", "mapped_over_it"}
    assert {task for task, state in seen.states.items() if state != "success"} == skipped
    assert seen.results == {"values": ["a", "c"], "by index": ["a", "gap", "c", "gap"]}
    before = seen.run.states
    assert seen.run.clear("all_success", "none_skipped").wait().states == before


if in_dag_file():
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


def test_items_emit_the_same_asset_events(same):
    assert same("assets").events == [
        ("aliased", {"part": "a"}, None),
        ("table", {"part": "a"}, None),
        ("table", {}, None),
        ("yielded", {"rows": 1}, None),
        ("yielded", {"rows": 2}, None),
    ]


if in_dag_file():

    @both_ways()
    def equal_events(over):
        over(act.override(outlets=[Asset("same")]), how=["a", "b"])


def test_equal_asset_events_are_emitted_once(differing):
    expanded, iterated = differing("equal_events", events="Asset events")
    assert (expanded.events, iterated.events) == ([("same", {}, None)] * 2, [("same", {}, None)])


if in_dag_file():

    @both_ways()
    def none_results(over):
        collect(over(act, how=["none", "b"]))


def test_none_keeps_its_position(differing):
    expanded, iterated = differing("none_results", results="`None` results")
    assert (expanded.results, iterated.results) == ({"act": "['b']"}, {"act": "[None, 'b']"})


if in_dag_file():

    @both_ways()
    def partial_failure(over):
        collect(over(act, how=["a", "fail"]))


def test_a_failed_task_has_no_partial_result(differing):
    expanded, iterated = differing("partial_failure", results="Results after a failure")
    assert (expanded.results, iterated.results) == ({"act": "['a']"}, {"act": "[]"})


if in_dag_file():

    @both_ways()
    def counting_rules(over):
        over(act, how=["a", "fail"]) >> child.override(trigger_rule="one_success")()


def test_trigger_rules_see_one_state(differing):
    expanded, iterated = differing("counting_rules", state="Trigger rules", states="Trigger rules")
    assert (expanded.states["child"], iterated.states["child"]) == ("success", "upstream_failed")
