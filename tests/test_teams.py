"""Teams on one service: what a token opens, whose share a run gets, and ending a run."""

import json
from itertools import islice

import pytest

import forebay as fb
from support import data, functions
from support.calls import DISPATCHER, FETCH, call, refusal
from support.cluster import Cluster, eventually, run
from support.operations import HTTP, messages, scrape, training
from support.paced import Trainer


def write_teams(root, **changes):
    """Each team's token is its name. Both may read `common`."""
    teams = {"vision": {"allow_python": [functions.__name__], "share": 3}, "speech": {}}
    lines = []
    for name in teams | changes:
        if changes.get(name, {}) is not None:
            (root / f"{name}.token").write_text(name)
            own = {"token_file": f"{name}.token", "allow": [f"{root}/{name}", f"{root}/common"]}
            own |= teams.get(name, {}) | changes.get(name, {})
            lines += [f"[{name}]", *(f"{key} = {json.dumps(own[key])}" for key in own)]
    (root / "next.toml").write_text("\n".join(lines))
    (root / "next.toml").replace(root / "teams.toml")


def start(cluster, root, *flags, **options):
    for name in ("vision", "speech", "common"):
        data.write_numbered(root / name, [100])
    (root / "own.token").write_text("operator")
    token = ("--token-file", root / "own.token")
    cluster.start_dispatcher(*token, "--teams", root / "teams.toml", *HTTP)
    cluster.start_worker(*token, *flags, **options)
    return cluster


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_teams(root := tmp_path_factory.mktemp("teams"))
    return root


@pytest.fixture(scope="module")
def shared(root):
    with Cluster(root, root) as cluster:
        yield start(cluster, root, *functions.FLAGS, env=functions.ENV)


@pytest.fixture
def open_as(shared):
    def open_(team, pipeline, **options):
        return fb.Loader(pipeline, service=shared.address, token=team, timeout=20, **options)

    return open_


def batches(folder):
    return data.numbered(folder).batch(10)


def status_as(cluster, root, team):
    return cluster.status("--token-file", root / f"{team}.token")


def test_a_token_opens_only_its_teams_prefixes_and_modules(root, open_as):
    assert data.ids(open_as("vision", batches(root / "vision").map(functions.same))) == [
        *range(100)
    ]
    assert len(open_as("operator", batches(root / "speech"))) == 10
    own = data.numbered(root / "speech")
    for pipeline, words in [
        (batches(root / "vision"), "team speech has only its own"),
        (batches(root / "speech/../vision"), "team speech"),
        (fb.concat([own, data.numbered(root / "vision")]), "team speech"),
        (own.cache(root / "vision/cache"), "team speech"),
        (own.map(functions.same), "team speech may not run Python from support.functions"),
        (fb.from_dataset("support.functions:same"), "may not run Python"),
    ]:
        with pytest.raises(fb.AccessError, match=words):
            len(open_as("speech", pipeline))


def test_a_cache_gives_no_team_the_files_that_another_has_loaded(root, open_as):
    (root / "vision/secret").write_text("secret")
    (root / "common/paths.csv").write_text(f"path\n{root}/vision/secret\n")
    loaded = fb.read_csv(root / "common/paths.csv").load_file("path", into="data")
    for pipeline in (loaded.cache(), loaded.cache(version=1).filter("length(data) = 6")):
        with open_as("vision", pipeline.batch(1)) as first:
            assert [batch["data"] for batch in first] == [[b"secret"]]
            with pytest.raises(fb.ForebayError, match="outside"):
                list(open_as("speech", pipeline.batch(1)))


def test_a_cache_keeps_no_file_for_a_team_that_may_no_longer_load_it(cluster, tmp_path):
    write_teams(tmp_path)
    start(cluster, tmp_path)
    (tmp_path / "vision/secret").write_text("secret")
    (tmp_path / "common/paths.csv").write_text(f"path\n{tmp_path}/vision/secret\n")
    loaded = fb.read_csv(tmp_path / "common/paths.csv").load_file("path").cache().batch(1)
    options = {"service": cluster.address, "token": "vision"}
    with fb.Loader(loaded, **options) as first:
        assert len(list(first)) == 1
        write_teams(tmp_path, vision={"allow": [f"{tmp_path}/common"]}, text={})
        eventually(lambda: cluster.dispatcher.log().count("loaded the teams") == 2)
        with pytest.raises(fb.AccessError, match="outside"):
            list(fb.Loader(loaded, seed=1, **options))


def test_a_team_neither_sees_nor_reaches_another(root, shared, open_as, tmp_path):
    pb, pipeline = messages(tmp_path), batches(root / "common")
    with pytest.raises(fb.PipelineError):
        len(open_as("vision", batches(root / "vision/hidden-name")))
    with (
        open_as("vision", pipeline, run="a") as ours,
        open_as("speech", pipeline, run="b") as theirs,
    ):
        assert data.digests(ours) == data.digests(theirs)
        runs = {run["name"]: run for run in status_as(shared, root, "own")["runs"]}
        assert (runs["a"]["team"], runs["b"]["team"]) == ("vision", "speech")
        seen, job = status_as(shared, root, "speech"), runs["a"]["job_id"]
        assert [run["name"] for run in seen["runs"] if run["name"]] == ["b"]
        assert job not in str(seen)
        assert "hidden-name" not in str(seen)
        assert "hidden-name" in str(status_as(shared, root, "vision"))

        worker = seen["workers"][0]["address"]
        hello = pb.FetchRequest(hello={"protocol_version": 1, "job_id": job})
        with call(worker, FETCH, hello, token="vision") as responses:
            assert pb.FetchResponse.FromString(next(responses)).HasField("ready")
        reopen = {"protocol_version": 1, "job_id": job, "pipeline": pipeline._native.normalized()}
        index = pb.GetIndexRequest(key="0" * 32, job_id=runs["b"]["job_id"])
        for address, method, request, code in [
            (worker, FETCH, hello, "PERMISSION_DENIED"),
            (worker, "/forebay.v1.PeerService/ReadRecords", b"", "PERMISSION_DENIED"),
            (shared.address, DISPATCHER + "Work", b"", "PERMISSION_DENIED"),
            (shared.address, DISPATCHER + "FindOwner", b"", "PERMISSION_DENIED"),
            (
                shared.address,
                DISPATCHER + "Read",
                pb.ReadRequest(open=reopen),
                "FAILED_PRECONDITION",
            ),
        ]:
            assert refusal(address, method, request, token="speech")[0] == code, method
        for method, request, words in [
            ("GetJob", pb.GetJobRequest(job_id=job), "no such job"),
            ("GetIndex", index, "no index of this job"),
            ("Cancel", pb.CancelRequest(run="a"), "no run"),
            ("Cancel", pb.CancelRequest(run=job), "no run"),
            ("Cancel", pb.CancelRequest(run="a", team="vision"), "only that team's"),
        ]:
            options = {"token": "speech", "closes": True}
            assert words in refusal(shared.address, DISPATCHER + method, request, **options)[1]
        assert len(list(ours)) == 10
    impostor = shared.start_worker("--token-file", root / "speech.token", wait=False)
    assert impostor.wait(30) == 1
    assert "only for trainers" in impostor.log()


def test_a_teams_own_threads_get_its_indexes(root, open_as, caplog):
    pipeline = data.numbered(root / "speech").filter("id % 2 = 0").repeat(50).batch(10)
    assert data.ids(open_as("speech", pipeline, local_threads=1)) == [*range(0, 100, 2)] * 50
    assert not caplog.messages


def test_a_cancelled_run_ends_with_the_reason_and_no_other_does(root, shared, open_as):
    def cancel(*arguments):
        flags = ("--service", shared.address, "--token-file", root / "own.token")
        return run("cancel", *arguments, *flags, check=False)

    pipeline = data.numbered(root / "common").repeat().batch(10)
    ranks = [open_as("vision", pipeline, run="big", rank=own, world_size=2) for own in range(2)]
    others = [open_as("speech", pipeline, run="big"), open_as("vision", pipeline, run="small")]
    assert all(next(iter(loader)) for loader in ranks + others)
    assert "--team" in cancel("big").stderr
    assert "no run" in cancel("bigger").stderr
    assert "2 loaders" in cancel("big", "--team", "vision", "--reason", "it <b>hogs").stdout
    for rank in ranks:
        with pytest.raises(fb.CancelledError, match="cancelled: it <b>hogs"):
            list(rank)
    assert [len(list(islice(loader, 200))) for loader in others] == [200, 200]

    (job,) = {
        run["job_id"] for run in status_as(shared, root, "speech")["runs"] if run["name"] == "big"
    }
    assert cancel(job[:8]).returncode == 0
    with pytest.raises(fb.CancelledError, match="no reason"):
        list(others[0])
    others[1].close()


def test_status_and_metrics_say_what_each_run_costs(root, shared, open_as):
    def find(name):
        return next(own for own in status_as(shared, root, "own")["runs"] if own["name"] == name)

    pipeline = data.numbered(root / "vision").repeat().batch(10)
    with training(pipeline, shared.address, 0.01, token="vision", run="costly"):
        eventually(lambda: any("costly" in series for series in scrape(shared.dispatcher)))
        found = eventually(lambda: (own := find("costly"))["needed_workers"] > 0 and own)
        assert found["cpu_seconds"] > 0 < found["bytes_read"]
        labels = f'{{host="{found["host"]}",job_id="{found["job_id"]}",run="costly",team="vision"}}'
        assert scrape(shared.dispatcher)[f"forebay_run_cpu_seconds{labels}"] > 0
        flags = ("--service", shared.address, "--token-file", root / "vision.token")
        assert f'run "costly" of team vision on {found["host"]}' in run("status", *flags).stdout


def test_threads_go_by_the_teams_shares_however_many_jobs_each_has(cluster, tmp_path):
    write_teams(tmp_path, speech={"max_workers": 2})
    start(cluster, tmp_path, fault="sleep=1000")

    def trainer(team, seed):
        pipeline = data.numbered(tmp_path / team).repeat().batch(5)
        return Trainer(fb.Loader(pipeline, service=cluster.address, token=team, seed=seed), step=0)

    with trainer("speech", 0) as first, trainer("speech", 1) as second:
        # What nobody else wants is lent.
        eventually(lambda: len(first.digests) + len(second.digests) > 100)
        with trainer("vision", 0) as modest:
            eventually(lambda: modest.digests)
            before = len(first.digests) + len(second.digests)
            eventually(lambda: len(modest.digests) > 300)
            # By the shares it is 100. Shared by job, it would be 600.
            assert 40 < len(first.digests) + len(second.digests) - before < 200
        eventually(lambda: status_as(cluster, tmp_path, "own")["desired_workers"] == 2)


def test_the_teams_change_without_a_restart(cluster, tmp_path):
    write_teams(tmp_path)
    start(cluster, tmp_path)

    def loader(team, folder):
        pipeline = data.numbered(tmp_path / folder).repeat().batch(10)
        return fb.Loader(pipeline, service=cluster.address, token=team, timeout=20)

    running = [
        iter(loader(*own))
        for own in [("speech", "speech"), ("vision", "common"), ("vision", "vision")]
    ]
    assert all(map(next, running))
    (tmp_path / "teams.toml").write_text("[speech]\ntoken = 'hunter2'")
    eventually(lambda: "the teams stay as they were" in cluster.dispatcher.log())
    assert "hunter2" not in cluster.dispatcher.log()
    (tmp_path / "teams.toml").write_text("")
    eventually(lambda: "it is empty" in cluster.dispatcher.log())
    assert next(iter(loader("speech", "speech")))

    write_teams(tmp_path, speech=None, text={}, vision={"allow": [f"{tmp_path}/vision"]})
    assert next(iter(loader("text", "common")))
    for batches, words in zip(running, ["no team speech", "team vision has only"], strict=False):
        with pytest.raises(fb.AccessError, match=words):
            list(batches)
    assert len(list(islice(running[2], 500))) == 500


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"allow": ["/etc"]}, "--allow"),
        ({"share": 0}, "share must be"),
        ({"token_file": "vision.token"}, "has its token"),
        ({"token_file": "absent"}, "cannot read the token file"),
        ({"shares": 2}, "unknown field `shares`"),
        (None, "needs a token of its own"),
    ],
)
def test_a_mistake_in_the_teams_stops_the_start(cluster, tmp_path, change, words):
    write_teams(tmp_path, speech=change or {})
    flags = ("--listen", cluster.address, "--allow", tmp_path, "--teams", tmp_path / "teams.toml")
    server = cluster.spawn("dispatcher", *flags, env={"FOREBAY_TOKEN": "own" if change else ""})
    assert server.wait(30) == 1
    assert words in server.log()
