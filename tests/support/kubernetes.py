"""A real Kubernetes control plane on loopback. It has no nodes: see `kubelet` for pods."""

import base64
import json
import os
import secrets
import ssl
import subprocess
import urllib.request

import yaml

from support.cluster import ROOT, Server, eventually, free_port

CHART = ROOT / "deploy/helm/forebay"
CONTROLLERS = "deployment,replicaset,job,serviceaccount,horizontalpodautoscaling,disruption"


def certificate(folder, name, *hosts):
    """A self-signed certificate, which is its own authority, and its key."""
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    command += ["-subj", f"/CN={name}", "-keyout", key, "-out", cert]
    command += ["-addext", "subjectAltName=" + ",".join(hosts)]
    command += ["-addext", "basicConstraints=critical,CA:FALSE"]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


class ControlPlane:
    """etcd, the API server and the controllers."""

    def __init__(self, folder):
        self.folder, self.servers, self.token = folder, [], secrets.token_hex(16)
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.cert, self.key = certificate(folder, "api", "IP:127.0.0.1")
        self.tls = ssl.create_default_context(cafile=self.cert)
        self.env = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}
        cluster = {"server": self.url, "certificate-authority": str(self.cert)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").touch(0o600)
        (folder / "kubeconfig").write_text(json.dumps(config))
        (folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")

    def spawn(self, program, *flags):
        log = self.folder / f"{program}.log"
        self.servers.append(Server([program, *flags], log, self.env, cwd=self.folder))

    def start(self):
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self.spawn(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
        )
        self.spawn(
            "kube-apiserver",
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self.cert}",
            f"--tls-private-key-file={self.key}",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={self.cert}",
            f"--service-account-signing-key-file={self.key}",
            f"--service-account-issuer={self.url}",
            "--service-cluster-ip-range=10.96.0.0/24",
        )
        eventually(self.is_ready, "the API server", timeout=120)
        self.spawn(
            "kube-controller-manager",
            f"--kubeconfig={self.env['KUBECONFIG']}",
            f"--controllers={CONTROLLERS}",
            "--secure-port=0",
            "--leader-elect=false",
            "--flex-volume-plugin-dir=flex",
            "--horizontal-pod-autoscaler-sync-period=1s",
            "--horizontal-pod-autoscaler-cpu-initialization-period=0s",
        )

    def is_ready(self):
        for server in self.servers:
            assert server.poll() is None, server.log()
        return self.answers("/readyz")

    def stop(self):
        for server in reversed(self.servers):
            server.end()

    def request(self, path, method="GET", body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        with urllib.request.urlopen(request, context=self.tls, timeout=30) as response:
            return response.read()

    def get(self, path):
        return json.loads(self.request(path))

    def answers(self, path):
        try:
            return bool(self.request(path))
        except OSError:
            return False

    def run(self, *command, stdin=None, check=True):
        """Run `helm` or `kubectl` against this control plane."""
        options = {"capture_output": True, "text": True, "env": os.environ | self.env}
        done = subprocess.run(list(map(str, command)), input=stdin, check=False, **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def apply(self, *objects):
        self.run("kubectl", "apply", "--filename=-", stdin=yaml.safe_dump_all(objects))

    def namespace(self):
        """A new namespace that admits only pods that meet the `restricted` security standard."""
        name = f"test-{secrets.token_hex(4)}"
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        self.request("/api/v1/namespaces", "POST", {"metadata": {"name": name, "labels": labels}})
        account = f"/api/v1/namespaces/{name}/serviceaccounts/default"
        eventually(lambda: self.answers(account), "the controllers", timeout=90)
        return name

    def helm(self, verb, release, namespace, values, check=True):
        flags = (f"--namespace={namespace}", "--values=-")
        return self.run("helm", verb, release, CHART, *flags, stdin=json.dumps(values), check=check)
