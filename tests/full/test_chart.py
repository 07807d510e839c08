"""The objects that the Helm chart renders, checked by a real API server."""

import json
import re
import tomllib

import pytest
import yaml

import forebay as fb
from support.cluster import ROOT
from support.kubernetes import CHART, ControlPlane

LEAST = {"allow": ["s3://bucket"]}
PLACEMENT = {
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "affinity": {
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {"topologyKey": "zone", "labelSelector": {"matchLabels": {"a": "b"}}}
            ]
        }
    },
    "priorityClassName": "high",
    "extraArgs": ["--insecure"],
    "resources": {"limits": {"cpu": 8}},
}
EVERYTHING = {
    "allow": ["s3://bucket", "/data/a, b: #c"],
    "index": "s3://bucket/indexes",
    "image": {"repository": "example.com/forebay", "tag": "1.10", "pullSecrets": ["pull"]},
    "token": {"existingSecret": "123"},
    "tls": {"existingSecret": "certificate", "clientCertificates": True},
    "serviceAccount": {"name": "reader", "annotations": {"example.com/role": "arn:aws:iam::1"}},
    "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
    "envFrom": [{"secretRef": {"name": "keys"}}],
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    "podLabels": {"team": "vision"},
    "podAnnotations": {"example.com/note": "true"},
    "ipv6": True,
    "dispatcher": PLACEMENT,
    "worker": PLACEMENT | {"allowPython": ["augment"], "image": "mine:1", "maxUnavailable": 2},
    "autoscaling": {"mode": "keda", "prometheusUrl": "http://prometheus:9090"},
    "networkPolicy": {"egress": [{"ports": [{"port": 443}]}], "monitoring": [], "trainers": []},
    "monitoring": {
        "prometheusOperator": True,
        "labels": {"release": "prometheus"},
        "otlpEndpoint": "http://collector:4318",
    },
    "exampleJob": {"enabled": True, "data": "s3://bucket/*.tfrecord", "epochs": 10**6},
}
CLAIM = {
    "worker": {"spill": {"sizeGiB": 2_000_000, "storageClassName": "ssd"}},
    "podSecurityContext": {"fsGroup": 65532},
}
BARE = LEAST | {
    "autoscaling": {"mode": "none", "minWorkers": 40},
    "networkPolicy": {"enabled": False},
    "monitoring": {"dashboard": False},
    "serviceAccount": {"create": False},
}
IDLE = {"mode": "none", "minWorkers": 0}
SPREAD = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}
FLEET = LEAST | {
    "allowWrite": ["s3://bucket/caches"],
    "teams": {
        "vision": {"allow": ['s3://bucket/"a" & é'], "share": 3, "maxWorkers": 2_000_000},
        "123": {"allow": ["s3://bucket/b"], "allowPython": []},
    },
    "serviceMesh": True,
    "env": [
        {"name": "TEAM", "value": "all"},
        {"name": "OTEL_RESOURCE_ATTRIBUTES", "value": "team=$(TEAM)"},
        {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
        {"name": "FOREBAY_SPILL_SIZE", "value": "1GiB"},
    ],
    "podLabels": {"app.kubernetes.io/component": "mine"},
    "podAnnotations": {"note": "all"},
    "dispatcher": {
        "env": [
            {
                "name": "OTEL_RESOURCE_ATTRIBUTES",
                "valueFrom": {"fieldRef": {"fieldPath": "metadata.annotations['note']"}},
            }
        ],
        "podAnnotations": {"note": "role=dispatcher"},
    },
    "worker": {
        "env": [{"name": "FOREBAY_SPILL", "value": "$(FOREBAY_SPILL)/$(TEAM)"}],
        "nodeSelector": {"pool": "reserved"},
        "topologySpreadConstraints": [SPREAD],
        "resources": {"limits": {"cpu": "6000m"}},
    },
    "workerPools": {
        "spot-with-disks": {
            "nodeSelector": {"capacity": "spot"},
            "spill": {"sizeGiB": 100},
            "autoscaling": {"minWorkers": 0, "above": 16, "sharePercent": 30, "cpuUtilization": 0},
        },
        "fixed": {"autoscaling": IDLE},
    },
    "autoscaling": {
        "mode": "keda",
        "prometheusUrl": "https://prometheus:9090",
        "authenticationRef": {"name": "prometheus"},
        "triggerMetadata": {"authModes": "bearer"},
    },
    "networkPolicy": {"releases": [{"release": "more", "namespace": "lab"}], "egress": [{}]},
    "monitoring": {
        "prometheusOperator": True,
        "otlpEndpoint": "http://collector:4318",
        "disabledAlerts": ["ForebayJobFailed"],
    },
}
JOINED = {
    "join": {"release": "main", "namespace": "ml"},
    "token": {"existingSecret": "copy"},
    "autoscaling": {"mode": "keda", "prometheusUrl": "http://prometheus:9090"},
    "networkPolicy": {"egress": [{"ports": [{"port": 443}]}]},
    "monitoring": {"prometheusOperator": True},
}


def custom_kind(group, version, kind):
    """An operator's kind. Its real schema is not at hand, so this takes any `spec`."""
    spec = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        plane.apply(
            custom_kind("keda.sh", "v1alpha1", "ScaledObject"),
            custom_kind("monitoring.coreos.com", "v1", "PodMonitor"),
            custom_kind("monitoring.coreos.com", "v1", "PrometheusRule"),
        )
        plane.run("kubectl", "wait", "--for=condition=Established", "crd", "--all")
        yield plane
    finally:
        plane.stop()


def render(plane, values, release="forebay", namespace="default"):
    text = plane.helm("template", release, namespace, values).stdout
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}


def validate(plane, objects, namespace):
    flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-")
    command = ("kubectl", "create", f"--namespace={namespace}", *flags)
    return plane.run(*command, stdin=yaml.safe_dump_all(objects.values()), check=False)


@pytest.mark.parametrize(
    ("release", "values"),
    [
        ("forebay", LEAST),
        ("a" * 53, EVERYTHING),
        ("v1.2", BARE),
        ("true", LEAST | {"autoscaling": {"mode": "external", "cpuUtilization": 0}}),
        ("2024", LEAST),
        ("forebay", LEAST | CLAIM),
        ("a" * 32, FLEET),
        ("more", JOINED),
    ],
    ids=["defaults", "everything", "bare", "external", "numbered", "claim", "fleet", "joined"],
)
def test_the_api_server_accepts_every_object(plane, release, values):
    namespace = plane.namespace()
    done = validate(plane, render(plane, values, release, namespace), namespace)
    assert done.returncode == 0, done.stderr


def test_that_validation_catches_mistakes(plane):
    namespace = plane.namespace()
    for mistake, complaint in [
        ({"worker": {"tolerations": [{"kee": "spot"}]}}, "unknown field"),
        ({"securityContext": {"allowPrivilegeEscalation": True}}, "would violate PodSecurity"),
    ]:
        done = validate(plane, render(plane, LEAST | mistake, namespace=namespace), namespace)
        assert done.returncode != 0
        assert complaint in done.stderr


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"allow": []}, "set allow to"),
        ({"allow": "s3://bucket"}, "allow"),
        ({"worker": {"drainSecond": 5}}, "drainSecond"),
        ({"worker": {"maxUnavailable": 0}}, "maxUnavailable"),
        ({"worker": {"allowPython": ["augment"]}}, "needs worker.image"),
        ({"worker": {"resources": {"requests": {"cpu": None}}}}, "requests.cpu"),
        ({"worker": {"spill": {"sizeGiB": "10Gi"}}}, "sizeGiB"),
        ({"worker": CLAIM["worker"]}, "needs podSecurityContext.fsGroup"),
        ({"worker": {"spill": {"storageClassName": "a", "volume": {"emptyDir": {}}}}}, "not both"),
        ({"autoscaling": {"mode": "hpa"}}, "mode"),
        ({"autoscaling": {"mode": "keda"}}, "needs autoscaling.prometheusUrl"),
        ({"autoscaling": {"minWorkers": 20}}, "is above autoscaling.maxWorkers"),
        ({"autoscaling": {"cpuUtilization": 0}}, "cpuUtilization above 0"),
        ({"monitoring": {"otlpEndpoint": "collector:4318"}}, "otlpEndpoint"),
        ({"tls": {"clientCertificates": True}}, "needs tls.existingSecret"),
        ({"exampleJob": {"enabled": True}}, "needs exampleJob.data"),
        ({"autoscaling": {"minWorkers": 0}}, "minWorkers=0 needs autoscaling.mode=keda"),
        ({"workerPools": {"a": {"drainSecond": 5}}}, "drainSecond"),
        ({"workerPools": {"a": {"allowPython": ["b"]}}}, "in workerPools.a, worker.allowPython"),
        ({"workerPools": {"a": {}}, "autoscaling": {"mode": "external"}}, "would add 200%"),
        ({"join": {"release": "main"}}, "allow has no effect with join.release"),
        ({"join": JOINED["join"]}, "join.namespace needs token.existingSecret"),
        ({"teams": {"vision": {"share": 2}}}, "allow"),
        ({"monitoring": {"disabledAlerts": ["ForebayJobFail"]}}, "has ForebayJobFail, which"),
    ],
)
def test_bad_values_are_refused_by_name(plane, values, complaint):
    done = plane.helm("template", "forebay", "default", LEAST | values, check=False)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_the_chart_passes_its_linter_and_has_the_release_s_version(plane):
    plane.run("helm", "lint", "--strict", CHART, "--set=allow={/data}")
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == fb.__version__


def test_the_documented_values_are_accepted(plane):
    page = (ROOT / "docs/guides/deploying.md").read_text()
    examples = re.findall(r'```yaml title="values.yaml"\n(.*?)```', page, re.DOTALL)
    assert examples
    for example in examples:
        values = yaml.safe_load(example)
        render(plane, values if "join" in values else LEAST | values)


def test_an_empty_list_of_peers_admits_nobody(plane):
    policy = render(plane, EVERYTHING)["NetworkPolicy", "forebay"]["spec"]
    own = {"app.kubernetes.io/name": "forebay", "app.kubernetes.io/instance": "forebay"}
    assert [rule["from"] for rule in policy["ingress"]] == [[{"podSelector": {"matchLabels": own}}]]


def test_workers_may_call_each_other_when_egress_is_limited(plane):
    objects = render(plane, EVERYTHING)
    policy = objects["NetworkPolicy", "forebay"]["spec"]
    (rule,) = [rule for rule in policy["egress"] if {"port": 5051} in rule["ports"]]
    assert rule["to"] == [{"podSelector": policy["podSelector"]}]
    assert {"port": 5051} in policy["ingress"][0]["ports"]


def spill_of(plane, values):
    """A worker's spill volume, its budget there, and its request for the node's disk."""
    pod = render(plane, LEAST | values)["Deployment", "forebay-worker"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert {"name": "spill", "mountPath": env["FOREBAY_SPILL"]} in container["volumeMounts"]
    (volume,) = [volume for volume in pod["volumes"] if volume.pop("name") == "spill"]
    requests = container["resources"]["requests"]
    return volume, env["FOREBAY_SPILL_SIZE"], requests.get("ephemeral-storage")


def test_a_worker_s_spill_budget_fits_its_volume(plane):
    assert spill_of(plane, {}) == ({"emptyDir": {"sizeLimit": "10Gi"}}, "9216MiB", "10Gi")
    for kind, request in {"requests": "30Gi", "limits": None}.items():
        own = {"worker": {"resources": {kind: {"ephemeral-storage": "30Gi"}}}}
        assert spill_of(plane, own)[2] == request

    volume, budget, request = spill_of(plane, CLAIM)
    claim = volume["ephemeral"]["volumeClaimTemplate"]["spec"]
    assert claim["storageClassName"] == "ssd"
    assert claim["resources"] == {"requests": {"storage": "2000000Gi"}}
    assert (budget, request) == ("1843200000MiB", None)

    disk = {"hostPath": {"path": "/mnt/ssd"}}
    assert spill_of(plane, {"worker": {"spill": {"volume": disk}}}) == (disk, "9216MiB", None)


def test_each_release_has_the_dashboard_and_alerts_of_its_own(plane):
    objects = render(plane, EVERYTHING, "vision", "ml")
    dashboard = objects["ConfigMap", "vision-forebay-dashboard"]["data"]["forebay.json"]
    assert json.loads(dashboard) == json.loads((CHART / "files/dashboard.json").read_text())
    (group,) = objects["PrometheusRule", "vision-forebay"]["spec"]["groups"]
    for rule in group["rules"]:
        selectors = re.findall(r"\b(?:forebay_\w+|up\b)({[^}]*})?", rule["expr"])
        assert selectors
        assert all('namespace="ml", job="vision"' in selector for selector in selectors)


@pytest.fixture(scope="module")
def fleet(plane):
    return render(plane, FLEET)


def template_of(objects, component):
    return objects["Deployment", f"forebay-{component}"]["spec"]["template"]


def env_of(objects, component):
    """A container's variables, as the kubelet expands them. A field stands for its value."""
    env = {}
    for variable in template_of(objects, component)["spec"]["containers"][0]["env"]:
        assert variable["name"] not in env
        field = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
        value = variable.get("value", field)
        env[variable["name"]] = re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], value)
    return env


def test_the_user_s_variables_replace_or_extend_the_chart_s(fleet):
    worker, dispatcher = env_of(fleet, "worker"), env_of(fleet, "dispatcher")
    shared = "k8s.namespace.name=default,k8s.pod.name=metadata.uid,team=all"
    assert worker["OTEL_RESOURCE_ATTRIBUTES"] == shared
    assert dispatcher["OTEL_RESOURCE_ATTRIBUTES"] == f"{shared},metadata.annotations['note']"
    assert (worker["FOREBAY_SPILL"], worker["FOREBAY_SPILL_SIZE"]) == ("/spill/all", "1GiB")
    assert "FOREBAY_SPILL" not in dispatcher
    for component, note in {"worker": "all", "dispatcher": "role=dispatcher"}.items():
        assert template_of(fleet, component)["metadata"]["annotations"] == {"note": note}


def test_each_pool_selects_its_own_pods_alone(fleet):
    servers = fleet["NetworkPolicy", "forebay"]["spec"]["podSelector"]["matchExpressions"][0]
    for component in ("worker", "worker-fixed", "worker-spot-with-disks"):
        # A Deployment's selector cannot change, so an upgrade fails if this does.
        labels = {"name": "forebay", "instance": "forebay", "component": component}
        labels = {f"app.kubernetes.io/{key}": value for key, value in labels.items()}
        name, pod = f"forebay-{component}", template_of(fleet, component)
        for kind in ("Deployment", "PodDisruptionBudget"):
            assert fleet[kind, name]["spec"]["selector"] == {"matchLabels": labels}
        service = fleet["Service", name]["spec"]
        assert (service["clusterIP"], service["selector"]) == ("None", labels)
        assert labels.items() <= pod["metadata"]["labels"].items()
        spread = SPREAD | {"labelSelector": {"matchLabels": labels}}
        assert pod["spec"]["topologySpreadConstraints"] == [spread]
        assert component in servers["values"]
    for component, nodes in {
        "fixed": {"pool": "reserved"},
        "spot-with-disks": {"capacity": "spot"},
    }.items():
        assert template_of(fleet, f"worker-{component}")["spec"]["nodeSelector"] == nodes


def test_pools_divide_the_dispatcher_s_number(fleet):
    assert fleet["Deployment", "forebay-worker-fixed"]["spec"]["replicas"] == 0
    first, spot = (
        fleet["ScaledObject", f"forebay-worker{pool}"]["spec"] for pool in ("", "-spot-with-disks")
    )
    (whole, cpu), (rest,) = first["triggers"], spot["triggers"]
    assert rest["metadata"]["query"] == f"clamp_min({whole['metadata']['query']} - 16, 0)"
    assert (whole["metadata"]["threshold"], rest["metadata"]["threshold"]) == ("1", "3.334")
    assert (spot["minReplicaCount"], spot["cooldownPeriod"]) == (0, 300)
    assert rest["authenticationRef"] == {"name": "prometheus"}
    assert rest["metadata"]["authModes"] == "bearer"
    # 85% of a limit of 6, in percent of a request of 4.
    assert cpu["metadata"]["value"] == "127"


def test_an_alert_can_be_turned_off(fleet):
    def names(rules):
        return {rule.get("alert") for group in rules["groups"] for rule in group["rules"]}

    every = names(yaml.safe_load((CHART / "files/alerts.yaml").read_text()))
    assert every - names(fleet["PrometheusRule", "forebay"]["spec"]) == {"ForebayJobFailed"}


def test_only_the_dispatcher_gets_the_teams(fleet):
    pod = template_of(fleet, "dispatcher")["spec"]
    (container,) = pod["containers"]
    folder = "/etc/forebay/teams"
    assert {f"--teams={folder}/teams.toml", "--allow-write=s3://bucket/caches"} < {
        *container["args"]
    }
    assert {"name": "teams", "mountPath": folder, "readOnly": True} in container["volumeMounts"]
    assert not any("subPath" in mount for mount in container["volumeMounts"])
    sources = [{kind: {"name": "forebay-teams"}} for kind in ("configMap", "secret")]
    assert {"name": "teams", "projected": {"sources": sources}} in pod["volumes"]
    assert fleet["Secret", "forebay-teams"]["data"].keys() == FLEET["teams"].keys()
    assert tomllib.loads(fleet["ConfigMap", "forebay-teams"]["data"]["teams.toml"]) == {
        "vision": {
            "token_file": f"{folder}/vision",
            "allow": FLEET["teams"]["vision"]["allow"],
            "share": 3,
            "max_workers": 2_000_000,
        },
        "123": {"token_file": f"{folder}/123", "allow": ["s3://bucket/b"], "allow_python": []},
    }
    assert "teams" not in json.dumps(template_of(fleet, "worker"))


def test_adding_a_team_restarts_nothing_and_keeps_the_other_tokens(plane):
    namespace, teams, states = plane.namespace(), {}, []
    for verb, team in {"install": "vision", "upgrade": "speech"}.items():
        teams[team] = {"allow": [f"s3://bucket/{team}"]}
        plane.helm(verb, "forebay", namespace, BARE | {"teams": teams, "autoscaling": IDLE})
        deployments = plane.get(f"/apis/apps/v1/namespaces/{namespace}/deployments")["items"]
        tokens = plane.get(f"/api/v1/namespaces/{namespace}/secrets/forebay-teams")["data"]
        states.append(([each["spec"] for each in deployments], tokens["vision"]))
    assert states[0] == states[1]
    assert tokens["speech"] != tokens["vision"]


def test_a_release_of_workers_belongs_to_the_service_that_it_joins(plane, fleet):
    objects = render(plane, JOINED, "more", "lab")
    kinds = (
        "Deployment NetworkPolicy Pod PodDisruptionBudget PodMonitor ScaledObject ServiceAccount"
    )
    assert sorted(kind for kind, _ in objects) == kinds.split()
    pod = objects["Deployment", "more-forebay-worker"]["spec"]["template"]["spec"]
    assert "--dispatcher=main-forebay.ml.svc:5050" in pod["containers"][0]["args"]
    trigger = objects["ScaledObject", "more-forebay-worker"]["spec"]["triggers"][0]
    assert 'namespace="ml", app_kubernetes_io_instance="main"' in trigger["metadata"]["query"]
    (endpoint,) = objects["PodMonitor", "more-forebay"]["spec"]["podMetricsEndpoints"]
    labels = {rule["targetLabel"]: rule["replacement"] for rule in endpoint["relabelings"]}
    assert labels == {"job": "main", "namespace": "ml"}

    for policy, release, namespace in [
        (objects["NetworkPolicy", "more-forebay"]["spec"], "main", "ml"),
        (fleet["NetworkPolicy", "forebay"]["spec"], "more", "lab"),
    ]:
        pods = {"app.kubernetes.io/name": "forebay", "app.kubernetes.io/instance": release}
        other = {
            "podSelector": {"matchLabels": pods},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        }
        assert other in policy["ingress"][0]["from"]
        assert other in policy["egress"][1]["to"]
