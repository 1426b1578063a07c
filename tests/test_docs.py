import re
import subprocess
import sys

import pytest
from support import ROOT


def test_the_configuration_page_is_current():
    generated = subprocess.run([sys.executable, ROOT / "docs/write_configuration.py"], capture_output=True, text=True)
    assert generated.stdout == (ROOT / "docs/configuration.md").read_text()


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page.name, anchor)


@pytest.mark.slow
def test_the_python_example_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/commands.md").read_text(), re.DOTALL)
    subprocess.run([sys.executable, "-c", f"{example}assert 0 < results['bpd'] < 16"], cwd=tmp_path, check=True)
    assert (tmp_path / "grid.png").exists()


@pytest.mark.slow
def test_the_example_of_a_network_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    check = "assert ddpm.load('runs/small').network.first.filters == 16"
    subprocess.run([sys.executable, "-c", example + check], cwd=tmp_path, check=True)
