"""What can travel between ranks, and what is refused."""

import subprocess
import sys
from array import array
from dataclasses import dataclass, fields, is_dataclass
from unittest.mock import Mock

import numpy
import pytest
import torch

from autodeploy import RankError, Report, RequestError, SamplingParams
from autodeploy.backends.program import Limits
from autodeploy.core.layer_groups import LayerGroups
from autodeploy.core.outputs import CompletionOutput, EngineOutput, Logprob
from autodeploy.core.report import RankReport
from autodeploy.core.step_input import StepInput
from autodeploy.distributed import messages as job
from autodeploy.distributed.host import HostResources
from autodeploy.distributed.placement import RankPlacement
from autodeploy.distributed.rendezvous import RendezvousInfo
from autodeploy.distributed.serialization import PLAIN_DATA, UnknownMessageError
from autodeploy.engine.bad_words import BadWords
from autodeploy.engine.multimodal.inputs import MultimodalInputs, Tile
from autodeploy.engine.request import Request
from autodeploy.engine.stop_strings import StopStrings
from autodeploy.executor import messages as replica
from autodeploy.executor import rank_main
from autodeploy.executor.remote import RemoteExecutor, ReplicaServer
from autodeploy.loader.graph_mode import NoGraphError
from autodeploy.ops.lora import Adapter, LoraWeights
from autodeploy.ops.pooling import PoolingState
from autodeploy.quantization.quantize import quantized
from autodeploy.worker import messages as worker
from autodeploy.worker.worker import Worker

MATRIX = torch.arange(64.0).view(2, 32)
RENDEZVOUS = RendezvousInfo("host", "\0path", b"key", ["10.0.0.1"], 5)
PLACEMENT = RankPlacement(1, "host", 7, "cpu")
RANK_REPORT = RankReport(1, "host", 7, "cpu", 2, 100)
ADAPTER = Adapter(b"digest", {"weight": LoraWeights(MATRIX, MATRIX.T)})
STEP = StepInput(32)
STEP.add([4, 5, 6], 0, [2], 1)


def travelled(message, codec=PLAIN_DATA):
    header, blobs = codec.encode(message)
    return codec.decode(header, bytearray(b"".join(blobs)))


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
            PLAIN_DATA.encode([value])
    for header in (
        b'["record", "Popen", "x"]',
        b'["error", "SystemExit", "x"]',
        b'["dtype", "load"]',
        b'["eval", "1"]',
    ):
        with pytest.raises(UnknownMessageError):
            PLAIN_DATA.decode(header, bytearray())


def full_request():
    """Returns a request in which no field has its default."""
    return Request(
        id=3,
        prompt=[1, 2],
        params=SamplingParams(max_tokens=5, seed=1),
        max_length=7,
        salt=b"salt",
        streaming=True,
        send=print,
        decoder=Mock(),
        end_ids=frozenset({1}),
        stop_ids=frozenset({2}),
        stop_words=StopStrings(["a"], {"a": [4]}),
        bad_words=BadWords(array("i", [5]), [[6, 7]]),
        bias=MATRIX[0],
        mm_inputs=MultimodalInputs([Tile(b"key", {"pixels": MATRIX}, [0])], [range(2)]),
        grammar=Mock(lark="start: /a/"),
        adapter=ADAPTER,
        pooling=PoolingState(("mean",), 0, 2),
        is_bidirectional=True,
        token_types=[0, 1],
    )


def submit_command(*requests):
    control = Mock(failure=None)
    RemoteExecutor(control).submit(list(requests))
    return control.broadcast_async.call_args.args[0]


def job_examples():
    yield job.DescribeHost()
    yield job.Reply(HostResources.here())
    yield job.StartWorker(RENDEZVOUS)
    yield job.StartReplica(RENDEZVOUS)
    yield job.Exit()


def worker_examples():
    yield worker.OpenCheckpoint({"dtype": "auto"}, None, torch.bfloat16, PLACEMENT)
    yield job.Reply(worker.CheckpointOpened(10, True, None))
    yield worker.ConnectSharedMemory([0, 1])
    yield worker.ConnectMpi([0, 1], 9)
    yield worker.ConnectTorch([0, 1], "127.0.0.1", 5, 0.5)
    limits = Limits(8, 2, 2, 64, 4, 32, torch.int8, layer_groups=LayerGroups([1, 0], 16, 8))
    yield worker.LoadShard({"nodes": []}, {"table": MATRIX}, limits, torch.float16)
    yield job.Notification(worker.ReadWeight(1, "weight", (0, 0, 1)))
    yield worker.Weight(quantized(MATRIX, "int8"))
    yield job.Reply(RANK_REPORT)
    yield worker.MeasureCacheMemory()
    yield job.Reply(worker.CacheMemory(None))
    yield worker.AllocateCache(4)
    yield job.Reply(worker.Done())
    yield worker.RecordExpertChoices([STEP])
    yield worker.RunBaseline([STEP], ADAPTER, True, 1.5)
    yield worker.DescribeBaselines()
    yield job.Reply(worker.BaselineInfo(False))
    yield worker.DropBaselines()
    yield worker.Forward(STEP, 2, exact=True, op_by_op=False)
    yield worker.Profile(STEP)
    yield worker.SetAdapter(1, ADAPTER)
    yield worker.WriteWeights(["weight"])
    yield worker.Sleep(keeps_weights=True)
    yield worker.WakeUp(with_cache=False)


def replica_examples():
    completion = CompletionOutput(0, "text", [7], logprobs=[{7: Logprob(-0.5, 1)}])
    yield replica.LoadReplica({"model": "m"}, "__main__", {"tokenizer.json": b"{}"}, [PLACEMENT])
    yield job.Notification(replica.WorkersWanted([3], RENDEZVOUS))
    yield job.Reply(replica.ReplicaReady(Report("m", ranks=[RANK_REPORT]), 64, MATRIX))
    yield submit_command(full_request())
    yield job.Notification(replica.Output(3, EngineOutput([completion], True, RequestError("why"))))
    yield replica.Abort(3)
    yield replica.ReadCounters()
    yield job.Reply(replica.Counters(**dict.fromkeys(replica.Counters.__annotations__, 1)))
    yield replica.DrainStats()
    yield job.Reply(replica.Stats([{"iter": 1}]))
    yield replica.QueueCommand(replica.WriteWeights({"floats": MATRIX, "codes": quantized(MATRIX, "int8")}))
    yield replica.QueueCommand(replica.LoadVisionEncoder({"floats": MATRIX}))
    yield replica.QueueCommand(replica.Sleep(keeps_weights=True))
    yield replica.QueueCommand(replica.WakeUp(with_cache=False))
    yield replica.QueueCommand(replica.ResetPrefixCache())
    yield replica.QueueCommand(replica.RefuseRequests("why"))
    yield replica.RunCommands()
    yield job.Notification(replica.CommandsDone(RequestError("why")))


def comparable(value, seen):
    """Returns a message as values that `==` can compare, and adds the dataclasses in it to `seen`."""
    if is_dataclass(value):
        seen.add(type(value))
        return type(value), [comparable(getattr(value, field.name), seen) for field in fields(value)]
    if isinstance(value, dict):
        return {key: comparable(item, seen) for key, item in value.items()}
    if isinstance(value, list):
        return [comparable(item, seen) for item in value]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, Exception):
        return type(value), value.args
    return type(value), value


@pytest.mark.parametrize(
    ("module", "protocol", "examples"),
    [
        (job, job.JOB_PROTOCOL, job_examples),
        (worker, worker.WORKER_PROTOCOL, worker_examples),
        (replica, replica.REPLICA_PROTOCOL, replica_examples),
    ],
    ids=["job", "worker", "replica"],
)
def test_every_message_of_a_protocol_arrives_as_it_was_sent(module, protocol, examples):
    common = [job.Heartbeat(), job.Progress(), job.Notification(None), job.Failure(RankError("why"))]
    seen = set()
    for message in [*common, *examples()]:
        assert comparable(travelled(message, protocol), seen) == comparable(message, seen)
    defined = {kind for kind in vars(module).values() if is_dataclass(kind) and kind.__module__ == module.__name__}
    assert defined <= seen
    assert seen == set(protocol.records.values())


def test_a_message_of_another_protocol_is_neither_sent_nor_read():
    with pytest.raises(TypeError, match="Abort cannot be sent"):
        worker.WORKER_PROTOCOL.encode(replica.Abort(1))
    header, _ = replica.REPLICA_PROTOCOL.encode(replica.Abort(1))
    with pytest.raises(UnknownMessageError, match="Abort"):
        worker.WORKER_PROTOCOL.decode(header, bytearray())


def client_with(*commands):
    return Mock(commands=lambda: iter(commands))


def test_a_rank_a_worker_and_a_replica_refuse_a_command_that_they_do_not_know(monkeypatch):
    monkeypatch.setattr(rank_main, "logging", Mock())  # A rank silences the package's warnings.
    with pytest.raises(UnknownMessageError, match="Heartbeat has no handler"):
        rank_main.serve(client_with(job.Heartbeat()))
    with pytest.raises(UnknownMessageError, match="Stats has no handler"):
        ReplicaServer(client_with(replica.Stats([])), Mock(), None, Mock()).serve()
    client = client_with(worker.Done())
    Worker(client).serve()
    (error,) = client.report_error.call_args.args
    assert isinstance(error, UnknownMessageError)


def test_a_replica_gets_every_field_of_a_request_and_its_adapter_only_once():
    sent = full_request()
    command = travelled(submit_command(sent, sent), replica.REPLICA_PROTOCOL)
    assert [request.adapter is None for request in command.requests] == [False, True]
    executor = Mock()
    decoder = Mock()
    grammars = Mock()
    ReplicaServer(client_with(command), executor, decoder, grammars).serve()
    for arrived in executor.submit.call_args.args[0]:
        assert arrived.decoder is decoder.for_request.return_value
        assert arrived.grammar is grammars.compile_lark.return_value
        for name in {field.name for field in fields(Request)} - {"send", "decoder", "grammar", "arrival_time"}:
            assert comparable(getattr(arrived, name), set()) == comparable(getattr(sent, name), set()), name
    grammars.compile_lark.assert_called_with("start: /a/")
    # A field that `Request` gains must be given a value here, so that the loop above covers it.
    plain = Request(0, [], SamplingParams(), 0, b"", False, repr)
    for field in fields(Request):
        assert comparable(getattr(sent, field.name), set()) != comparable(getattr(plain, field.name), set())


def test_a_rank_can_connect_before_it_imports_pytorch():
    script = "import sys, autodeploy.executor.rank_main; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
