"""`kubectl gpushare` reaches the API server through a proxy."""

import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from harness import run
from harness.proxy import proxy_to

# The API server's certificate has this name, but the local cluster has no DNS: only the proxy leads there.
BEHIND_THE_PROXY = "kubernetes.default.svc:443"


@pytest.fixture
def kubeconfig(api):
    return json.loads(Path(os.environ["KUBECONFIG"]).read_text())


@pytest.fixture
def server(kubeconfig):
    return kubeconfig["clusters"][0]["cluster"]["server"]


@pytest.fixture
def proxy(server):
    with proxy_to((urlsplit(server).hostname, 443), "me:p@ssword") as proxy:
        yield proxy


@pytest.fixture
def top(kubeconfig, tmp_path):
    def top(*flags, proxy_url=None, fails=False, **variables):
        kubeconfig["clusters"][0]["cluster"].update({"server": f"https://{BEHIND_THE_PROXY}", "proxy-url": proxy_url})
        (tmp_path / "config").write_text(json.dumps(kubeconfig))
        variables = {"PATH": os.environ["PATH"], "KUBECONFIG": tmp_path / "config", **variables}
        settings = [f"{name}={value}" for name, value in variables.items()]
        return run("env", "-i", *settings, "kubectl-gpushare", "top", *flags, fails=fails)

    return top


@pytest.mark.parametrize("start", ["http://me:p%40ssword@", "socks5://"])
@pytest.mark.parametrize("setting", ["HTTPS_PROXY", "https_proxy", "proxy_url"])
def test_the_proxy_of_the_environment_or_the_kubeconfig_is_used(top, proxy, node, start, setting):
    assert node.name in top(**{setting: start + proxy.address})
    assert proxy.asked_for == {BEHIND_THE_PROXY}


def test_no_proxy_is_matched_against_the_server_that_is_called(top, proxy, server, node):
    assert node.name in top(f"--server={server}", HTTPS_PROXY=f"socks5://{proxy.address}", NO_PROXY="a.b,10.96.0.0/16")
    assert proxy.asked_for == set()


def test_an_error_names_the_proxy_and_not_its_password(top, proxy):
    refused = top(HTTPS_PROXY=f"http://me:wrong@{proxy.address}", fails=True)
    assert f"through the proxy {proxy.address}" in refused and "authorization required" in refused
    unknown_scheme = top(HTTPS_PROXY=f"ftp://me:wrong@{proxy.address}", fails=True)
    assert "starts with http://" in unknown_scheme and "wrong" not in refused + unknown_scheme
    assert "starts with http://" in top(HTTPS_PROXY=proxy.address, fails=True)
    assert "one comma" in top(HTTPS_PROXY=f"http://{proxy.address}", NO_PROXY="a,,b", fails=True)
