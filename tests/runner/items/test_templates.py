from types import SimpleNamespace

import jinja2
import pytest
from airflow.sdk import DAG, BaseOperator
from markupsafe import Markup

from taskiter_runner.items.templates import Templates

CONTEXT = {"ds": "2026-01-02", "dag_run": SimpleNamespace(conf={"url": "{{ 1 }}"}), "ti": SimpleNamespace(index=0)}


@pytest.fixture
def node():
    return BaseOperator(task_id="task", dag=DAG("dag"))


@pytest.mark.parametrize("template", ["{{ ds }}.csv\n", "{{ dag_run.conf.url ~ dag_run.conf['url'] }}"])
def test_a_template_that_no_item_can_change_is_rendered_once_as_airflow_would(node, template):
    templates = Templates(node)
    text = templates.rendered_ahead(template, (), CONTEXT)
    assert text == node.render_template(template, CONTEXT)
    assert not templates.is_dynamic(text, (), set())


@pytest.mark.parametrize("template", ["{{ ti.index }}", "{{ ds.upper() }}", "{{ ds | random }}", "{{ ts }}", "{{ ds"])
def test_any_other_template_is_left_for_each_item(node, template):
    templates = Templates(node)
    assert templates.rendered_ahead(template, (), CONTEXT) is template
    assert templates.is_dynamic(template, (), set())


class Awkward:
    _private = "private"

    @property
    def broken(self):
        raise ValueError("no value")


class Fields(BaseOperator):
    template_fields = ("first", "second")
    template_ext = (".sql",)


class RendersItself(Fields):
    def _render(self, template, context, dag=None):
        return super()._render(template, context, dag).upper()


LOOK_UPS = [
    "{{ ti.index }}",
    "a\r\n{{ ds }}{# note #} {{- row.name }} {{ row['name'] }}{{ row.list.0 }}{{ row.list[1] }}\n",
    "{% raw %}{{ ds }}{% endraw %}{{ row.none }} {{ row.list }}",
    "<{{ row.markup }}<",
    "{{ dag_run.conf.url }} {{ dag_run['conf']['url'] }}",
    "{{ awkward._private }}",
]
OTHERS = [
    *(
        "{{ row.missing }}",
        "{{ row.missing.more }}",
        "{{ missing }}",
        "{{ awkward.broken }}",
        "{{ awkward.__class__ }}",
    ),
    *("{{ own_macro }}", "{{ self }}", "{{ none }}", "{{ ds | upper }}", "{{ row[ds] }}", "{{ ds[:4] }}", "{{ ds"),
    *("{% if ds %}{{ ds }}{% endif %}", "{{ ds }}.sql", ["{{ ds }}"]),
]
SETTINGS = {
    "usual": ({}, Fields, {}),
    "lenient": ({"template_undefined": jinja2.Undefined}, Fields, {}),
    "native Dag": ({"render_template_as_native_obj": True}, Fields, {}),
    "native operator": ({}, Fields, {"render_template_as_native_obj": True}),
    "escaping": ({"jinja_environment_kwargs": {"autoescape": True}}, Fields, {}),
    "own rendering": ({}, RendersItself, {}),
}


def rendered(setting, template, render):
    dag_options, cls, options = SETTINGS[setting]
    dag = DAG("dag", user_defined_macros={"own_macro": "own", "ds": "hidden"}, **dag_options)
    templates, operator = Templates(BaseOperator(task_id="node", dag=dag)), cls(task_id="task", dag=dag, **options)
    operator.first, operator.second = template, "after {{ task.first }}"
    row = {"name": "n", "list": [1, "<"], "none": None, "markup": Markup("<b>")}
    try:
        render(templates, operator, {**CONTEXT, "task": operator, "row": row, "awkward": Awkward()})
    except Exception as error:
        return repr(error)
    return repr([operator.first, operator.second])


def ours(templates, operator, context):
    templates.render(operator, ["first", "second"], context, set())


def airflows(templates, operator, context):
    operator.render_template_fields(context, operator.dag.get_template_env())


@pytest.mark.parametrize("setting", SETTINGS)
def test_any_template_gives_the_text_or_the_error_that_airflow_gives(setting):
    for template in LOOK_UPS + OTHERS:
        assert rendered(setting, template, ours) == rendered(setting, template, airflows), template


@pytest.mark.parametrize("template", LOOK_UPS)
def test_a_template_that_only_looks_values_up_is_not_compiled(template, monkeypatch):
    expected = rendered("usual", template, airflows)
    monkeypatch.setattr(jinja2.Environment, "compile", None)
    assert rendered("usual", template, ours) == expected
    assert "after " in expected
