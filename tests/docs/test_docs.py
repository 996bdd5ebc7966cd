"""A Python example in the docs is a whole Dag file, or an excerpt of the tested file that its first line names."""

import re
from pathlib import Path

from taskiter_runner import options

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    f"{page.stem.replace('-', '_')}_{number}.py": code
    for page, text in PAGES.items()
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
}
EXCERPTS = {
    name: match for name, code in EXAMPLES.items() if (match := re.match(r"# (\S+\.py)\n(.*)", code, re.DOTALL))
}


def test_every_dag_in_the_docs_succeeds(stack):
    published = stack.publish({name: code for name, code in EXAMPLES.items() if name not in EXCERPTS})
    assert "README_0.py" in published
    assert [name for name, dag_ids in published.items() if not dag_ids] == []
    runs = [stack.trigger(dag_id) for dag_ids in published.values() for dag_id in dag_ids]
    assert [run.explain() for run in runs if run.wait().state != "success"] == []


def test_every_excerpt_is_in_its_file():
    def lines(code):
        return "\n".join(line.strip() for line in code.splitlines() if line.strip())

    assert EXCERPTS
    assert [
        name for name, match in EXCERPTS.items() if lines(match[2]) not in lines((ROOT / match[1]).read_text())
    ] == []


def test_every_link_leads_somewhere():
    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\(([^):#]+)[^):]*\)", text)]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_option_is_documented_with_its_default():
    text = PAGES[ROOT / "docs/deployment.md"]
    assert [str(option) for option in options.ALL if f"| `{option}` | `{option.default}` |" not in text] == []
