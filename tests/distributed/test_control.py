"""Connections, commands and the watchdog, with threads as the ranks."""

import itertools
import pickle
import socket
import struct
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from autodeploy import CheckpointError, OptionError, RankError
from autodeploy.distributed import client as client_module
from autodeploy.distributed import control as control_module
from autodeploy.distributed import launchers, messages
from autodeploy.distributed import rendezvous as rendezvous_module
from autodeploy.distributed.client import ControlClient
from autodeploy.distributed.control import ControlGroup
from autodeploy.distributed.dispatcher import Dispatcher
from autodeploy.distributed.serialization import UnknownMessageError

PROTOCOL = messages.JOB_PROTOCOL


@pytest.fixture(autouse=True)
def _quick_heartbeats(monkeypatch):
    monkeypatch.setattr(client_module, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(control_module, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(control_module, "_CLOSE_SECONDS", 0.1)


def connected(count=2, timeout=30, parent=None, before=lambda rendezvous: rendezvous, other_hosts=False):
    """Returns a control group, followed by the clients of its ranks."""
    control = ControlGroup(timeout, PROTOCOL, parent)
    ranks = []

    def send_rendezvous(rendezvous):
        rendezvous = before(rendezvous)
        ranks.extend(ControlClient(rendezvous, rank, PROTOCOL) for rank in range(1, count + 1))

    control.accept_workers(range(1, count + 1), other_hosts, send_rendezvous)
    return control, *ranks


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_only_those_who_have_the_key_connect_and_the_port_closes_afterwards(tmp_path):
    ports = []
    silent = socket.socket()

    def strangers_first(rendezvous):
        ports.append(address := ("127.0.0.1", rendezvous.port))
        silent.connect(address)
        payload = pickle.dumps(Trap(tmp_path / "sprung"))
        for data in (payload, struct.pack("!QQ", len(payload), 0) + payload, struct.pack("!QQ", 2**60, 2**60)):
            with socket.create_connection(address, timeout=5) as stranger, suppress(ConnectionError):
                stranger.sendall(data)
                while stranger.recv(1000):  # Until it is thrown out.
                    pass
        remote = replace(rendezvous, host="elsewhere", addresses=["127.0.0.1"])
        for wrong in (rendezvous, remote):
            with pytest.raises(RankError, match="cannot reach its driver"):
                rendezvous_module.connect(replace(wrong, key=b"guess"), 1)
        return remote

    control, rank = connected(1, before=strangers_first, other_hosts=True)
    with closing(control), silent:
        control.broadcast("work")
        assert next(rank.commands()) == "work"
        assert not (tmp_path / "sprung").exists()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(ports[0])


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(rendezvous_module, "__version__", "0.0.1")
    with pytest.raises(RankError, match=r"Rank 1 has autodeploy 0\.0\.1"):
        connected(1)


def test_a_rank_that_never_joins_is_named():
    with pytest.raises(RankError, match="waiting for rank 2"):
        ControlGroup(0.5, PROTOCOL).accept_workers(
            [1, 2], False, lambda rendezvous: ControlClient(rendezvous, 1, PROTOCOL)
        )


def test_a_lost_rank_fails_all_control_groups_of_its_job_and_an_ordinary_error_only_its_own():
    job = ControlGroup(30, PROTOCOL)
    (first, a), (second, b), (third, _) = (connected(1, parent=job) for _ in range(3))
    a.report_error(CheckpointError("No such file."))
    with pytest.raises(CheckpointError, match=r"^On rank 1: No such file"):
        first.collect_replies(str)
    assert (job.failure, second.failure) == (None, None)
    b.close()
    with pytest.raises(RankError, match="Rank 1 died"):
        third.collect_replies(str)
    assert job.failure is second.failure


def test_heartbeats_cover_idleness_and_progress_covers_long_work_but_nothing_covers_a_missing_reply():
    control, one, two = connected(timeout=0.5)
    time.sleep(0.8)

    def work():
        for _ in range(16):
            time.sleep(0.05)
            two.report_progress()
        two.reply("b")

    one.reply("a")
    threading.Thread(target=work).start()
    assert control.collect_replies(str) == {1: "a", 2: "b"}
    two.reply("c")
    with pytest.raises(RankError, match=r"waiting for rank 1\."):
        control.collect_replies(str)
    assert list(one.commands()) == []


def test_a_silent_rank_is_lost_even_while_nothing_is_asked_of_it():
    control, _, two = connected(timeout=0.5)
    two._closed.set()
    with pytest.raises(RankError, match=r"waiting for rank 2\."):
        control.check(wait_seconds=30)


def test_a_rank_whose_work_stands_still_is_lost():
    control, moving, stuck = connected(timeout=0.5)
    moving.count_progress = itertools.count().__next__
    stuck.count_progress = lambda: 3
    with pytest.raises(RankError, match=r"waiting for rank 2\."):
        control.check(wait_seconds=30)


def test_asynchronous_commands_wait_in_turn_for_a_rank_that_does_not_read():
    control, rank = connected(1)
    with closing(control):
        control.broadcast_async(large := bytes(2**23))
        control.broadcast_async("next")
        assert list(itertools.islice(rank.commands(), 2)) == [large, "next"]


def test_a_notification_reaches_its_handler_and_an_unknown_one_fails_the_group():
    control, rank = connected(1)
    received = []
    dispatcher = Dispatcher()
    dispatcher.add(messages.Exit, received.append)
    control.on_notification(dispatcher)
    rank.notify(messages.Exit())
    rank.notify(messages.DescribeHost())
    with pytest.raises(RankError, match=r"rank 1 failed.*DescribeHost has no handler"):
        control.check(wait_seconds=30)
    assert received == [messages.Exit()]


def test_a_message_of_another_type_than_the_one_awaited_is_refused():
    control, rank = connected(1)
    with closing(control):
        rank.reply(messages.Exit())
        with pytest.raises(UnknownMessageError, match="Exit came in place of DescribeHost"):
            control.collect_replies(messages.DescribeHost)
        control.broadcast(messages.Exit())
        with pytest.raises(UnknownMessageError, match="Exit came in place of DescribeHost"):
            rank.receive(messages.DescribeHost)


def test_a_library_that_waits_for_a_dead_rank_is_left_behind():
    control, rank = connected(1)
    assert control.call_unless_failed(lambda: 5) == 5
    with pytest.raises(RankError, match="Rank 1 died"):
        control.call_unless_failed(lambda: (rank.close(), time.sleep(60)))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2"}, None),
        (
            {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "x", "PMI_SIZE": "3", "PMI_RANK": "0"},
            ("torchrun", 1, 2),
        ),
        ({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}, ("mpirun", 3, 4)),
        ({"PMI_SIZE": "1", "PMI_RANK": "0"}, None),
        ({"PMI_SIZE": "2", "PMI_RANK": "1", "AUTODEPLOY_LAUNCHER": "none"}, None),
    ],
)
def test_which_launcher_is_found(monkeypatch, variables, expected):
    monkeypatch.setattr(launchers.os, "environ", variables)
    found = launchers.find_launcher()
    assert (found and (found.name, found.rank, found.size)) == expected


def test_a_misspelt_choice_of_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_LAUNCHER", "off")
    with pytest.raises(OptionError, match="auto or none"):
        launchers.find_launcher()
