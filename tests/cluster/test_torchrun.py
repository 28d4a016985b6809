"""torchrun on two hosts."""

import json
import signal

import psutil
import pytest

from tests.support import ROOT, assert_whole, ddp_course, line_of, saved_weights, updates_in, wait_until

pytestmark = pytest.mark.cluster
EXACT = ["--num-envs=4", "--rollout-steps=16", "--vectorization=sync", "--dtype=float64", "--normalize=both"]
SCRIPT = ROOT / "tests" / "programs" / "across_nodes.py"
TRAIN = ["-m", "course_lib", "train", *EXACT, "--out=run"]


def static(nodes, *script, before=(), **variables):
    meeting = ["--nnodes=2", f"--master-addr={nodes[0].address}", "--master-port=29500"]
    return [
        node.start(*before, "torchrun", *meeting, f"--node-rank={n}", *script, **variables)
        for n, node in enumerate(nodes)
    ]


def logs(agents):
    return [agent.log.read_text() for agent in agents]


def rank_of(agent):
    (torchrun,) = psutil.Process(agent.pid).children()
    (rank,) = torchrun.children()
    return rank


def test_two_hosts_give_the_weights_of_one_machine(nodes, tmp_path):
    agents = static(nodes, *TRAIN, "--steps=1280")
    alone = ddp_course("train", *EXACT, "--steps=1280", "--ranks=1", "--out", tmp_path / "alone")
    assert [alone.returncode, *(agent.wait(300) for agent in agents)] == [0, 0, 0], logs(agents)
    assert "bit-identical" in logs(agents)[0] and "bit-identical" not in logs(agents)[1]
    assert (saved_weights(tmp_path / "run") - saved_weights(tmp_path / "alone")).abs().max() < 1e-9
    assert_whole(tmp_path / "run", 20)


def test_a_killed_rank_is_restarted_and_the_run_finishes(nodes, tmp_path):
    meeting = ["--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-endpoint={nodes[0].address}:29500"]
    agents = [
        node.start(
            *("torchrun", *meeting, f"--local-addr={node.address}", f"--rdzv-conf=is_host={node is nodes[0]}"),
            *(*TRAIN, "--steps=12800", "--resume", "--checkpoint-seconds=1000"),
        )
        for node in nodes
    ]
    assert wait_until(lambda: len(updates_in(tmp_path / "run")) >= 5), logs(agents)
    rank_of(agents[1]).send_signal(signal.SIGKILL)
    assert [agent.wait(300) for agent in agents] == [0, 0], logs(agents)
    assert "starts afresh" in logs(agents)[0] and "Resuming after update 1 " in logs(agents)[0]
    assert_whole(tmp_path / "run", 200)


def test_with_the_link_cut_both_sides_stop_and_say_why(nodes, tmp_path):
    agents = static(nodes, *TRAIN, "--steps=100000000", "--timeout=20")
    assert wait_until((tmp_path / "run" / "checkpoint.pt").exists), logs(agents)
    ranks = [rank_of(agent) for agent in agents]
    nodes[1].run("ip", "link", "set", "cable", "down")
    assert not psutil.wait_procs(ranks, timeout=30)[1]
    assert [agent.wait(30) for agent in agents] == [1, 1]
    for rank, log in enumerate(logs(agents)):
        assert f"Rank {rank} lost the other ranks: no answer within 20 s" in log
    assert saved_weights(tmp_path / "run").isfinite().all()


def test_a_hang_across_hosts_is_explained_while_it_lasts_and_afterwards(nodes, tmp_path):
    agents = static(nodes, SCRIPT, "mismatch", before=["ddp-course", "record", "records"], GLOO_SOCKET_IFNAME="cable")

    def explained():
        ddp_course("explain", tmp_path / "records", "--json", report := tmp_path / "report.json")
        return report.exists() and (found := json.loads(report.read_text()))["verdict"] == "desynced" and found

    during = wait_until(explained)
    assert during, logs(agents)
    for node in nodes:
        node.close()
    after = explained()
    for earlier, later in zip(during.pop("ranks"), after.pop("ranks"), strict=True):  # the clocks ran on meanwhile
        assert earlier["rank"] == later["rank"] and 0 < earlier["seconds"] <= later["seconds"]
    assert after == during
    lines = {place["rank"]: place["line"] for place in reversed(during["findings"][0]["locations"])}
    assert lines == {0: line_of(SCRIPT, "dist.broadcast("), 1: line_of(SCRIPT, "dist.barrier(")}


def test_plain_gloo_offers_a_loopback_address_and_the_records_say_so(nodes, tmp_path):
    agents = static(nodes, SCRIPT, "healthy", before=["ddp-course", "record", "records"])
    assert wait_until(lambda: any(agent.poll() for agent in agents)), logs(agents)
    assert "set GLOO_SOCKET_IFNAME" in ddp_course("explain", tmp_path / "records").stdout


def test_a_disk_that_fills_up_costs_nothing_that_was_saved(nodes):
    host, train = nodes[0], ["ddp-course", "train", *EXACT, "--out=disk", "--steps=640", "--checkpoint-seconds=0"]
    host.run("sh", "-c", "mkdir disk && mount -t tmpfs -o size=300k none disk")  # room for one checkpoint, not two
    full = host.start(*train)
    assert full.wait(300) == 1
    assert "Cannot write `disk/checkpoint.pt`: No space left on device" in full.log.read_text()
    assert "Traceback" not in full.log.read_text()
    host.run("mount", "-o", "remount,size=1m", "disk")
    assert "Resuming after update 1 " in host.run(*train, "--resume")
    host.run("cp", "-r", "disk", "copy")
    assert_whole(host.folder / "copy", 10)
