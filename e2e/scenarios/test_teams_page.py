"""Runs every command of docs/teams.md, from an empty cluster to three teams."""

import re

import pytest

from harness import ROOT, WORKLOAD, run, wait_for

pytestmark = pytest.mark.cluster("4x16:L4", install=False, exclusive=True)


def test_the_page_leads_from_an_empty_cluster_to_three_teams(node, release):
    node.label({"gpushare.dev/enabled": None})
    variables = {
        "CHART": release.chart,
        "REPOSITORY": release.image.rsplit(":", 1)[0],
        "NODE": node.name,
        "IMAGE": WORKLOAD,
    }
    page = (ROOT / "docs/teams.md").read_text()
    blocks = re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert 2 * len(blocks) == page.count("```"), "every block is one that this test runs"
    shell = ["env", *(f"{name}={value}" for name, value in variables.items()), "bash", "-euc"]

    def teams():
        return [{tenant["namespace"] for tenant in gpu.get("tenants", [])} for gpu in node.gpu_node()["status"]["gpus"]]

    outputs = []
    for block in blocks:
        outputs.append(run(*shell, block, cwd=ROOT))
        if block.startswith("start()"):
            wait_for(lambda: teams() == [{"search"}, {"payments"}, set(), {"speech"}], "each team to have its GPU")
    wait_for(lambda: teams() == [set(), {"payments"}, {"search"}, {"speech"}], "the drained pod to have moved")
    wait_for(lambda: node.gpu_node()["status"]["summary"]["kept"] == "1=payments,2=cordoned,3=speech", "the summary")
    assert any("1=payments,3=speech" in output for output in outputs)
