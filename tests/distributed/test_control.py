"""Messages, links and the watch over ranks, with threads as the ranks."""

import itertools
import pickle
import socket
import struct
import threading
import time
from array import array
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy
import pytest
import torch

from autodeploy import CheckpointError, OptionError, RankError
from autodeploy.distributed import connection, launchers, serialization
from autodeploy.distributed import control as control_module
from autodeploy.distributed.control import ControlClient, ControlGroup
from autodeploy.loader.graph_mode import NoGraphError


@pytest.fixture(autouse=True)
def _quick_ticks(monkeypatch):
    monkeypatch.setattr(control_module, "_TICK", 0.02)
    monkeypatch.setattr(control_module, "_LEAVING_SECONDS", 0.1)


def travelled(message):
    header, blobs = serialization.encode(message)
    return serialization.decode(header, bytearray(b"".join(blobs)))


def test_plain_data_arrives_as_it_was_sent():
    message = {1: [None, True, -0.5, float("inf"), "\ud800é"], (2, "dict"): (b"", b"\0x", range(1, 9, 2))}
    message |= {"sets": [{1}, frozenset({2})], "arrays": [array("i"), array("i", [-1, 7])], "type": torch.bfloat16}
    assert repr(travelled(message)) == repr(message)
    assert travelled([numpy.int64(3), numpy.float32(0.5), numpy.True_]) == [3, 0.5, True]
    error = travelled(NoGraphError("why"))
    assert (type(error).__name__, str(error)) == ("DeploymentError", "why")


def test_tensors_arrive_whatever_their_type_and_layout():
    whole = torch.arange(12.0).view(3, 4)
    tensors = [
        whole.t(),
        whole[1:, ::2].bfloat16(),
        whole[:0],
        whole[1, 1],
        whole > 3,
        whole[:1, :1].expand(1, 3).long(),
    ]
    for arrived, sent in zip(travelled(tensors), tensors, strict=True):
        torch.testing.assert_close(arrived, sent, rtol=0, atol=0)


def test_code_and_unknown_objects_do_not_travel():
    @dataclass
    class Unknown:
        x: int

    for value in (print, Unknown(1), Unknown, KeyError("x")):
        with pytest.raises(TypeError, match="cannot be sent"):
            serialization.encode([value])
    for header in (
        b'["record", "Popen", "x"]',
        b'["error", "SystemExit", "x"]',
        b'["dtype", "load"]',
        b'["eval", "1"]',
    ):
        with pytest.raises((KeyError, ValueError)):
            serialization.decode(header, bytearray())


def recruited(count=2, timeout=30, parent=None, before=lambda invitation: invitation, other_hosts=False):
    control, ranks = ControlGroup(timeout, parent), []

    def summon(invitation):
        invitation = before(invitation)
        ranks.extend(ControlClient(invitation, rank) for rank in range(1, count + 1))

    control.recruit(range(1, count + 1), other_hosts, summon)
    return control, *ranks


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_only_those_who_have_the_key_get_in_and_the_door_closes_behind_them(tmp_path):
    ports, silent = [], socket.socket()

    def strangers_first(invitation):
        ports.append(address := ("127.0.0.1", invitation.port))
        silent.connect(address)
        payload = pickle.dumps(Trap(tmp_path / "sprung"))
        for data in (payload, struct.pack("!QQ", len(payload), 0) + payload, struct.pack("!QQ", 2**60, 2**60)):
            with socket.create_connection(address, timeout=5) as stranger, suppress(ConnectionError):
                stranger.sendall(data)
                while stranger.recv(1000):  # Until it is thrown out.
                    pass
        remote = replace(invitation, host="elsewhere", addresses=["127.0.0.1"])
        for wrong in (invitation, remote):
            with pytest.raises(RankError, match="cannot reach its driver"):
                connection.join(replace(wrong, key=b"guess"), 1)
        return remote

    control, rank = recruited(1, before=strangers_first, other_hosts=True)
    with closing(control), silent:
        control.tell("work")
        assert next(iter(rank)) == "work"
        assert not (tmp_path / "sprung").exists()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(ports[0])


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(connection, "__version__", "0.0.1")
    with pytest.raises(RankError, match=r"Rank 1 has autodeploy 0\.0\.1"):
        recruited(1)


def test_a_rank_that_never_joins_is_named():
    with pytest.raises(RankError, match="waiting for rank 2"):
        ControlGroup(0.5).recruit([1, 2], False, lambda invitation: ControlClient(invitation, 1))


def test_a_lost_rank_fails_all_controls_of_its_job_and_an_ordinary_error_only_its_own():
    job = ControlGroup(30)
    (first, a), (second, b), (third, _) = (recruited(1, parent=job) for _ in range(3))
    a.report(CheckpointError("No such file."))
    with pytest.raises(CheckpointError, match=r"^On rank 1: No such file"):
        first.answers()
    assert (job.failure, second.failure) == (None, None)
    b.close()
    with pytest.raises(RankError, match="Rank 1 died"):
        third.answers()
    assert job.failure is second.failure


def test_signs_of_life_cover_idleness_and_notes_cover_long_work_but_nothing_covers_a_missing_answer():
    control, one, two = recruited(timeout=0.5)
    time.sleep(0.8)

    def work():
        for _ in range(16):
            time.sleep(0.05)
            two.note()
        two.answer("b")

    one.answer("a")
    threading.Thread(target=work).start()
    assert control.answers() == {1: "a", 2: "b"}
    two.answer()
    with pytest.raises(RankError, match=r"waiting for rank 1\."):
        control.answers()
    assert list(one) == []


def test_a_silent_rank_is_lost_even_while_nothing_is_asked_of_it():
    control, _, two = recruited(timeout=0.5)
    two._closed.set()
    with pytest.raises(RankError, match=r"waiting for rank 2\."):
        control.check(patience=30)


def test_a_rank_whose_work_stands_still_is_lost():
    control, moving, stuck = recruited(timeout=0.5)
    moving.progress, stuck.progress = itertools.count().__next__, lambda: 3
    with pytest.raises(RankError, match=r"waiting for rank 2\."):
        control.check(patience=30)


def test_posted_orders_wait_in_turn_for_a_rank_that_does_not_read():
    control, rank = recruited(1)
    with closing(control):
        control.post(large := bytes(2**23))
        control.post("next")
        assert list(itertools.islice(rank, 2)) == [large, "next"]


def test_a_library_that_waits_for_a_dead_rank_is_left_behind():
    control, rank = recruited(1)
    assert control.unless_failed(lambda: 5) == 5
    with pytest.raises(RankError, match="Rank 1 died"):
        control.unless_failed(lambda: (rank.close(), time.sleep(60)))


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
