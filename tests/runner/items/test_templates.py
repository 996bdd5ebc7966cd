from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, BaseOperator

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
