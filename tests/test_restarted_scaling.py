"""An autoscaler must not take a dispatcher's restart for the end of the load."""

from support.cluster import eventually
from support.data import numbered, write_numbered
from support.operations import HTTP, scrape, training


def test_workers_tell_a_new_dispatcher_how_many_were_desired(cluster, tmp_path):
    def desired():
        return scrape(cluster.dispatcher)["forebay_desired_workers"]

    cluster.start_dispatcher(*HTTP)
    cluster.start_worker(fault="sleep=10000")
    pipeline = numbered(write_numbered(tmp_path, [200])).repeat().batch(10)
    with training(pipeline, cluster.address, step_seconds=0.01):
        eventually(lambda: desired() > 1)
        # The second heartbeat from now follows an answer that held the number.
        for _ in range(2):
            made = cluster.records_made()
            eventually(lambda made=made: cluster.records_made() != made)
    cluster.dispatcher.end()
    # With no trainer left, only the worker can know.
    cluster.start_dispatcher(*HTTP)
    eventually(lambda: desired() > 1)
