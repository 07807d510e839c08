"""Stands in for a node and for the metrics adapters, none of which can run in a test."""

import base64
import json
import math
import random
import re
import ssl
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from support.cluster import DEBUG_COMMAND, Server, eventually
from support.kubernetes import certificate, encoded

EXTERNAL, RESOURCE = "external.metrics.k8s.io", "metrics.k8s.io"
COMPONENT = "app.kubernetes.io/component"


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def fetch(url):
    """The body at `url`, or None."""
    try:
        with urllib.request.urlopen(url, timeout=5) as response:
            return response.read().decode()
    except OSError:
        return None


class Pod:
    """A pod's one container, as a process with the pod's own arguments, variables and files.

    In place of a network and a file system, it gets a loopback address and a folder.
    """

    def __init__(self, node, manifest, address):
        self.node, self.manifest, self.address = node, manifest, address
        self.name, self.labels = manifest["metadata"]["name"], manifest["metadata"]["labels"]
        (self.container,) = manifest["spec"]["containers"]
        self.root = node.folder / self.name
        self.started, self.reported, self.stopped = now(), None, False
        self.mount()
        env = {"FOREBAY_CACHE": str(self.root / "tmp")}
        for variable in self.container["env"]:
            value = variable.get("value") or self.resolve(variable["valueFrom"])
            env[variable["name"]] = self.localize(
                re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], value)
            )
        command = [*self.container.get("command", DEBUG_COMMAND), *self.container["args"]]
        command = [sys.executable if word == "python" else self.localize(word) for word in command]
        self.process = Server(command, self.root / "log", env)
        self.cpu = (time.monotonic(), 0)

    def files(self, kind, name):
        data = self.node.plane.get(f"{self.node.path}/{kind}/{name}")["data"]
        decode = base64.b64decode if kind == "secrets" else str.encode
        return {key: decode(value) for key, value in data.items()}

    def mount(self):
        volumes = {volume["name"]: volume for volume in self.manifest["spec"]["volumes"]}
        for mount in self.container["volumeMounts"]:
            volume, folder = volumes[mount["name"]], self.root / mount["mountPath"][1:]
            folder.mkdir(parents=True)
            files = {}
            if "secret" in volume:
                files = self.files("secrets", volume["secret"]["secretName"])
            elif "configMap" in volume:
                files = self.files("configmaps", volume["configMap"]["name"])
            for name, content in files.items():
                (folder / name).write_bytes(content)

    def resolve(self, source):
        if secret := source.get("secretKeyRef"):
            return self.files("secrets", secret["name"])[secret["key"]].decode()
        if resource := source.get("resourceFieldRef"):
            assert resource["resource"] == "requests.cpu"
            cpu = self.container["resources"]["requests"]["cpu"]
            return str(math.ceil(int(cpu[:-1]) / 1000) if cpu.endswith("m") else cpu)
        fields = {"status.podIP": self.address, "metadata.name": self.name}
        for kind in ("annotations", "labels"):
            pairs = self.manifest["metadata"].get(kind, {}).items()
            fields |= {f"metadata.{kind}['{key}']": value for key, value in pairs}
        return fields[source["fieldRef"]["fieldPath"]]

    def localize(self, text):
        if text in [mount["mountPath"] for mount in self.container["volumeMounts"]]:
            return f"{self.root}{text}"
        text = text.replace("0.0.0.0", self.address)
        text = text.replace("/etc/forebay", f"{self.root}/etc/forebay")
        return text.replace(self.node.service_name, self.node.service_address)

    def url(self, port, path):
        ports = {each["name"]: each["containerPort"] for each in self.container["ports"]}
        return f"http://{self.address}:{ports[port]}{path}"

    def passes(self, probe):
        request = self.container[probe]["httpGet"]
        return fetch(self.url(request["port"], request["path"])) is not None

    def status(self):
        code = self.process.poll()
        probed = "readinessProbe" in self.container
        ready = code is None and (not probed or self.passes("readinessProbe"))
        return {
            "phase": {None: "Running", 0: "Succeeded"}.get(code, "Failed"),
            "startTime": self.started,
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }

    def usage(self):
        """What metrics-server would say: the CPUs used since it was last asked."""
        (then, before), self.cpu = self.cpu, (time.monotonic(), self.process.cpu_seconds())
        used = {"cpu": f"{round(1000 * (self.cpu[1] - before) / (self.cpu[0] - then))}m"}
        return {
            "metadata": {"name": self.name, "labels": self.labels},
            "timestamp": now(),
            "window": "1s",
            "containers": [{"name": self.container["name"], "usage": used}],
        }


class Node:
    """Runs the pods of one namespace, and stops them as Kubernetes does: with SIGTERM."""

    def __init__(self, plane, folder, service="forebay"):
        self.plane, self.folder, self.namespace = plane, folder, plane.namespace()
        self.path = f"/api/v1/namespaces/{self.namespace}"
        self.network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        self.service_name = f"{service}.{self.namespace}.svc"
        self.service_address = f"{self.network}.1"
        self.pods, self.failure, self.done = {}, None, threading.Event()
        self.thread = threading.Thread(target=self.follow)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *exception):
        self.done.set()
        self.thread.join()
        for pod in self.pods.values():
            pod.process.end()
            print(f"--- {pod.name}\n{pod.process.log()}")
        self.plane.request(
            f"/apis/autoscaling/v2{self.path[7:]}/horizontalpodautoscalers", "DELETE"
        )
        if self.failure:
            raise self.failure

    def follow(self):
        try:
            while not self.done.wait(0.3):
                self.reconcile()
        except Exception as failure:  # noqa: BLE001 (raised again on exit)
            self.failure = failure

    def reconcile(self):
        listed = self.plane.get(f"{self.path}/pods")["items"]
        wanted = {pod["metadata"]["name"]: pod for pod in listed}
        for name in wanted.keys() - self.pods.keys():
            is_dispatcher = wanted[name]["metadata"]["labels"][COMPONENT] == "dispatcher"
            address = f"{self.network}.{1 if is_dispatcher else len(self.pods) + 2}"
            self.pods = self.pods | {name: Pod(self, wanted[name], address)}
        for name, pod in self.pods.items():
            if name not in wanted and not pod.stopped:
                pod.stopped = True
                pod.process.terminate()
            elif name in wanted and (status := pod.status()) != pod.reported:
                try:
                    self.plane.request(
                        f"{self.path}/pods/{name}/status", "PATCH", {"status": status}
                    )
                    pod.reported = status
                except urllib.error.HTTPError as error:
                    if error.code != 404:  # deleted since it was listed
                        raise

    def all(self, component):
        assert not self.failure
        return [pod for pod in self.pods.values() if pod.labels[COMPONENT] == component]

    def running(self, component):
        return [pod for pod in self.all(component) if pod.process.poll() is None]

    def deployment(self, name):
        return self.plane.get(f"/apis/apps/v1/namespaces/{self.namespace}/deployments/{name}")

    def metric(self, name, selector=""):
        """The dispatcher's gauge, if its pod has the labels that Prometheus would match."""
        wanted = dict(pair.split("=") for pair in selector.split(",") if pair)
        for pod in self.running("dispatcher"):
            labels = {re.sub(r"\W", "_", key): value for key, value in pod.labels.items()}
            text = fetch(pod.url("http", "/metrics")) or ""
            found = re.search(rf"^{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)
            if found and wanted.items() <= labels.items():
                return float(found[1])
        return None


class Adapter(ThreadingHTTPServer):
    """Serves the two metrics APIs that the HPA controller reads, from a node's live processes."""

    def __init__(self, plane):
        super().__init__(("127.0.0.1", 0), AdapterHandler)
        self.node, self.serves_external = None, True
        cert, key = certificate(plane.folder, "adapter", "DNS:adapter.default.svc")
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(cert, key)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, daemon=True).start()
        spec = {"type": "ExternalName", "externalName": "localhost"}
        objects = [
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "adapter"}, "spec": spec}
        ]
        for group in (EXTERNAL, RESOURCE):
            spec = {
                "group": group,
                "version": "v1beta1",
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
                "service": {"name": "adapter", "namespace": "default", "port": self.server_port},
                "caBundle": encoded(cert),
            }
            kind = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService"}
            objects.append(kind | {"metadata": {"name": f"v1beta1.{group}"}, "spec": spec})
        plane.apply(*objects)
        for group in (EXTERNAL, RESOURCE):
            eventually(lambda group=group: plane.answers(f"/apis/{group}/v1beta1"), group)

    def answer(self, path, selector):
        match path.strip("/").split("/"):
            case ["apis", group, "v1beta1"]:
                external = group == EXTERNAL
                name = "forebay_desired_workers" if external else "pods"
                kind = "ExternalMetricValueList" if external else "PodMetrics"
                resources = [{"name": name, "kind": kind, "namespaced": True, "verbs": ["get"]}]
                return {
                    "kind": "APIResourceList",
                    "groupVersion": f"{group}/v1beta1",
                    "resources": resources,
                }
            case ["apis", group, "v1beta1", "namespaces", _, "pods"] if self.node:
                items = [pod.usage() for pod in self.node.running("worker") if not pod.stopped]
                return {"apiVersion": f"{group}/v1beta1", "kind": "PodMetricsList", "items": items}
            case ["apis", group, "v1beta1", "namespaces", _, name] if (
                self.node and self.serves_external
            ):
                if (value := self.node.metric(name, selector)) is not None:
                    items = [{"metricName": name, "timestamp": now(), "value": f"{value:g}"}]
                    return {
                        "apiVersion": f"{group}/v1beta1",
                        "kind": "ExternalMetricValueList",
                        "items": items,
                    }
        return None


class AdapterHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        selector = dict(urllib.parse.parse_qsl(url.query)).get("labelSelector", "")
        try:
            answer = self.server.answer(url.path, selector)
        except psutil.NoSuchProcess:
            answer = None
        self.send_response(200 if answer else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass
