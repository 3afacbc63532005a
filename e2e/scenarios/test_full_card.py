"""All that a GPU advertises can really be used."""

import pytest

from harness import wait_for

pytestmark = pytest.mark.cluster(exclusive=True)

FILL = """
gpu = Gpu()
told = int(os.environ["GPUSHARE_MEMORY_MIB"])
gpu.allocate(told * 0.95)
gpu.compute()
report(told=told, **gpu.identify())
idle()
"""


@pytest.mark.parametrize("spec", [{"memory": "1Gi"}, {"memory": "5Gi", "computeLimitPercent": 100}], ids=["1Gi", "5Gi"])
def test_every_share_of_a_full_card_gets_the_memory_it_was_told_of(ns, node, spec):
    gib = int(spec["memory"].removesuffix("Gi"))
    assert node.allocatable() == 15
    ns.share("equal", **spec)
    pods = [ns.pod(f"model-{number}", FILL, share="equal") for number in range(15 // gib)]
    for pod in pods:
        assert pod.report()["mps"]
        assert (gib - 1) * 1024 < pod.report()["told"] < gib * 1024

    ns.share("least", memory="1Gi")
    assert "no GPU has room for 1 GiB" in ns.pod("extra", share="least").wait_unschedulable()
    wait_for(lambda: node.gpu_node()["status"]["gpus"][0]["contexts"] == len(pods), "every context to be counted")
    gpu = node.gpu_node()["status"]["gpus"][0]
    assert (gpu["freeGib"], gpu["health"]) == (0, "Healthy")
    ns.wait_ready(len(pods))
