"""A search on a cluster of two nodes with one CPU each, so that a two-rank training fills it."""

import time

import psutil
import pytest

from ccl_tune.cluster import LOOPBACK, OBJECT_STORE, isolated
from tests.tune.sockets import addresses_of


@pytest.fixture
def cluster():
    """Processes that start meanwhile inherit the environment that keeps Ray on loopback."""
    with isolated():
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "node_ip_address": LOOPBACK, "object_store_memory": OBJECT_STORE}
        head = node | {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            cluster.add_node(**node)
            yield cluster
        finally:
            cluster.shutdown()


def free_cpus(cluster):
    return sum(node.get("CPU", 0) for node in cluster.global_state.available_resources_per_node().values())


def test_two_ranks_on_two_nodes_with_an_early_stop_a_kill_and_a_resume(search, cluster):
    space = "train.lr: [2e-3, 3e-3, 1e-9]\nbeta: [0.1, 0.2, 0.3]"
    settings = {
        "address": cluster.address,
        "ranks": 2,
        "objective": "pxap",
        "train.epochs": 4,
        "grace_epochs": 3,
    }
    with search.start(space, **settings) as job:
        job.wait_for(lambda: any(training["curve"] for training in search.trainings()), pause=0.2)
        assert free_cpus(cluster) == 0
        addresses = addresses_of(psutil.Process().children(recursive=True))
        assert addresses and all(address.is_loopback for address in addresses)
        job.wait_for(lambda: search.trainings()[0]["status"] == "done", pause=0.1)
        job.process.kill()
    first = search.trainings()[0]

    with search.start(space, **settings) as job:
        assert job.finish() == 0, job.output
    trainings, nodes = search.trainings(), {node["NodeID"] for node in cluster.global_state.node_table()}
    assert trainings[0] | {"trials": []} == first and "Training 1 " not in job.output

    assert len(nodes) == 2 and all(set(training["nodes"]) == nodes for training in trainings)
    assert len({training["port"] for training in trainings}) == 3
    assert "ranks: 2" in (search.out / "trainings/2/config.yaml").read_text()

    # ASHA waits for three rivals, so this stop also shows that it remembers the training from before the kill.
    assert [training["status"] for training in trainings] == ["done", "done", "stopped"], job.output
    assert list(trainings[2]["curve"]) == ["1", "2", "3"] and not trainings[2]["trials"]
    assert not (search.out / "trainings/3/model.safetensors").exists()

    # The stopped training held both CPUs, and every trial ran after it.
    assert job.output.index("stopped early") < job.output.index("\nTrial ")
    assert {node for trial in search.finished_trials() for node in trial["nodes"]} == nodes
    results = search.read("results.json")
    assert (results["trainings"], results["stopped_early"], results["trials"]) == (3, 1, 7)
    deadline = time.monotonic() + 20
    while free_cpus(cluster) < 2:
        assert time.monotonic() < deadline
        time.sleep(0.2)
