"""The manifests, sent to a real API server. It has no nodes, so no pod runs."""

import secrets
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest

from tests.deploy.files import DEPLOY, manifest, planted, proxy_pod
from tests.deploy.tools import Refused, free_port, run, tool

NAMESPACE = """
apiVersion: v1
kind: Namespace
metadata:
  name: strict
  # `enforce` judges only pods. `warn` judges a Deployment's template by the same rules.
  labels: {pod-security.kubernetes.io/enforce: restricted, pod-security.kubernetes.io/warn: restricted}
"""
both = pytest.mark.parametrize("name", ["service", "sidecar"])


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    """A server-side dry run in a namespace at the restricted Pod Security level. A warning is a failure."""
    etcd, server, kubectl = tool("etcd"), tool("kube-apiserver"), tool("kubectl")
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    run("openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", folder / "key")
    port = free_port()
    store = "unix://store:0"  # a socket in `folder`
    commands = [
        [etcd, f"--listen-client-urls={store}", f"--advertise-client-urls={store}", "--listen-peer-urls=unix://peer:0"],
        [
            server,
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            "--cert-dir=.",
            "--token-auth-file=tokens",
            "--service-account-issuer=test",
            "--service-account-key-file=key",
            "--service-account-signing-key-file=key",
            "--service-cluster-ip-range=10.0.0.0/24",
        ],
    ]
    client = [kubectl, f"--server=https://127.0.0.1:{port}", f"--token={token}", "--warnings-as-errors"]
    client += [f"--certificate-authority={folder}/apiserver.crt", "--namespace=strict"]

    def call(*arguments, text=None):
        return run(*client, *arguments, input=text, env={"HOME": str(folder)})  # not the user's own kubeconfig

    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        processes = []
        for command in commands:
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)))
            stack.callback(processes[-1].kill)
        deadline = time.monotonic() + 120
        while True:
            with suppress(Refused):
                call("get", "--raw=/readyz")
                break
            if time.monotonic() > deadline or any(each.poll() is not None for each in processes):
                pytest.fail(f"the API server did not start:\n{(folder / 'log').read_text()[-3000:]}")
            time.sleep(0.3)
        call("create", "-f-", text=NAMESPACE)
        yield lambda text: call("apply", "--dry-run=server", "--validate=strict", "-f-", text=text)


@pytest.mark.parametrize("name", ["service", "sidecar", "keeper", "backfill"])
def test_the_api_server_accepts_every_object_at_the_restricted_level(apply, name):
    answer = apply((DEPLOY / f"kubernetes/{name}.yaml").read_text())
    assert answer.count("created (server dry run)") == len(manifest(name))


@pytest.mark.parametrize(
    ("name", "right", "wrong", "complaint"),
    [
        ("service", "readinessProbe:", "readynessProbe:", "unknown field"),
        ("service", "minReplicas: 2", "minReplicas: 20", "maxReplicas"),
        ("service", "runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
        ("sidecar", "capabilities: {drop: [ALL]}", "", "PodSecurity"),
        ("sidecar", "restartPolicy: Always", "", "restartPolicy=Always"),
        ("sidecar", "name: esfusion-tmp, emptyDir", "name: tmp, emptyDir", "Not found"),
    ],
)
def test_the_api_server_finds_a_planted_mistake(apply, name, right, wrong, complaint):
    with pytest.raises(Refused, match=complaint):
        apply(planted(DEPLOY / f"kubernetes/{name}.yaml", right, wrong))


def test_the_service_the_budget_and_the_autoscaler_all_find_the_deployment():
    """The API server accepts a selector that matches nothing."""
    objects = manifest("service")
    deployment, service = objects["Deployment"], objects["Service"]["spec"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert service["selector"] == objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    assert service["ports"][0]["targetPort"] == proxy_pod("service")[1]["ports"][0]["name"]
    assert objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert "replicas" not in deployment["spec"]


@both
def test_the_container_is_bounded_and_writes_only_to_tmp(name):
    _, container = proxy_pod(name)
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert [mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")] == ["/tmp"]
    assert not any("subPath" in mount for mount in container["volumeMounts"])
    assert container["resources"]["requests"].keys() == container["resources"]["limits"].keys() == {"cpu", "memory"}
