"""What the server's benchmark sends, what it makes of the answers, and its targets. Nothing is timed."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import benchmarks
import qdequant
from benchmarks import harness, made_up_vocabulary, serve, serve_peer, serve_targets, shaped_models
from benchmarks.load import Request, run_load
from benchmarks.record import Record
from benchmarks.report import Table
from benchmarks.serve_work import MEDIAN, SPEED, TAIL, Work
from benchmarks.servers import HOST, Server, ServerError
from qdequant.files.gguf_file import model_of
from qdequant.models.text import Text
from tests.files.builders import write
from tests.files.llama_cpp import FOLDER, needs_llama_cpp
from tests.support import to_host

VOCAB_SIZE, Q8_0 = 1024, gguf.GGMLQuantizationType.Q8_0


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """The benchmark's model, with one narrow layer and a small vocabulary."""
    sizes = {"layers": 1, "width": 256, "heads": 2, "kv_heads": 1, "ffn": 256, "vocabulary": VOCAB_SIZE}
    shape = shaped_models.SHAPES[serve.SHAPE]
    types = dict.fromkeys(shape.mix(0, 1), Q8_0)
    shape = shape._replace(**sizes, context=256, mix=lambda layer, layers: types)
    monkeypatch.setitem(shaped_models.SHAPES, "toy", shape)
    values = np.random.default_rng(0).normal(0, 0.5, (4, 256)).astype(np.float32)
    (vectors,) = write(tmp_path / "vectors.gguf", {"values": (gguf.quants.quantize(values, Q8_0), Q8_0)})
    return shaped_models.write("toy", tmp_path / "toy.gguf", vectors, has_vocabulary=True)


def test_prompts_are_fresh_and_of_the_stated_length(toy):
    text = Text(model_of(toy).metadata)
    prompts = [text.chat_prompt(Work(VOCAB_SIZE, prompt_tokens=40).messages()) for _ in range(3)]
    assert [len(prompt) for prompt in prompts] == [40] * 3
    assert len({tuple(prompt[:8]) for prompt in prompts}) == 3


def test_only_tokens_with_a_text_have_logits(toy):
    file = qdequant.open(toy)
    silent = np.flatnonzero(~to_host(qdequant.dequantize(file["output.weight"])).any(axis=1))
    text = Text(model_of(file).metadata)
    assert silent.tolist() == made_up_vocabulary.textless_ids(VOCAB_SIZE)
    assert {token for token in range(VOCAB_SIZE) if not text.decode([token]).isascii()} < set(silent)


@contextlib.contextmanager
def answering(stream, status=200):
    """A server that sends this to every request, in chunks that end anywhere."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            pieces = [stream[start : start + 7] for start in range(0, len(stream), 7)]
            chunks = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])
            self.wfile.write(b"HTTP/1.1 %d Any\r\nTransfer-Encoding: chunked\r\n\r\n%b" % (status, chunks))

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Server(server.server_port, pid=0)
        finally:
            server.shutdown()


def events(*bodies):
    return b"".join(b"data: %b\n\n" % json.dumps(body, ensure_ascii=False).encode() for body in bodies)


def usage(reply_tokens):
    return events({"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": reply_tokens}})


TEXT = b": waiting\n\n" + events(
    *({"choices": [{"delta": {"content": text}}]} for text in (None, "é", " three longer word"))
)
DONE = b"data: [DONE]\n\n"
WORK = Work(VOCAB_SIZE, prompt_tokens=20, reply_tokens=5)


def test_each_request_is_sent_once_and_read_whole():
    with answering(TEXT + usage(5) + DONE) as server:
        load = WORK.send(server, clients=3, count=7)
    assert [(reply.estimated_tokens, reply.was_dropped) for reply in load.replies] == [(4, False)] * 7


def test_a_client_leaves_where_it_is_told():
    with answering(TEXT + usage(5) + DONE) as server:
        (reply,) = run_load(server.port, [Request({}, leave_after=1)], clients=1).replies
    assert (reply.estimated_tokens, reply.was_dropped, reply.usage, WORK.fault(reply)) == (1, True, None, None)


@pytest.mark.parametrize(
    ("stream", "status", "cause"),
    [
        (TEXT + usage(4) + DONE, 200, r"must have \(20, 5\) tokens, found \(20, 4\)"),
        (TEXT + usage(5), 200, "ended without"),
        (usage(5) + DONE, 200, "no text"),
        (TEXT + events({"error": "no GPU"}) + DONE, 200, "no GPU"),
        (b"busy", 429, "429"),
    ],
    ids=["short", "cut", "empty", "error", "refused"],
)
def test_work_that_was_not_done_gives_no_figure(stream, status, cause):
    with answering(stream, status) as server, pytest.raises(ServerError, match=cause):
        WORK.measure(server, clients=1)


def test_the_peer_keeps_each_setting_that_gains():
    def speed_of(flags):
        return 0 if "--backend-sampling" in flags else 10 + ("--kv-unified" in flags) - ("q8_0" in flags)

    assert serve_peer.best_flags(speed_of) == ["--ubatch-size", "2048", "--kv-unified"]


def test_each_figure_has_its_own_target():
    def row(clients, speed, median=10, tail=20):
        return {"clients": clients, SPEED: speed, MEDIAN: median, TAIL: tail}

    stage = {"clients": 256, "requests": 20_000, "dropped": 500, "errors": 0, "sequences left": 0, "free GPU MiB": 9}
    rows = serve_targets.of_serve(
        [row(1, 160), row(64, 1000)],
        [row(1, 100, median=9, tail=21), row(64, 500, median=40, tail=19)],
        [row(64, 1100)],
        [row(1, 130)],
    ).rows
    rows += serve_targets.of_endurance([stage | {"host MiB": size} for size in (50, 100, 103, 100)]).rows
    met = "yes no yes  no yes no  yes  no  yes yes yes yes no yes"
    assert [row["must met"] for row in rows] == met.split()


def test_a_run_that_fails_keeps_its_tables(toy, tmp_path, monkeypatch):
    def fails(path, work, plan, peer):
        yield Table("first", "", [{"reply": work.reply_tokens, "parts": plan.parts, "flags": plan.flags}])
        raise ServerError("fault")

    machine = SimpleNamespace(new_record=lambda options: Record("", {}, {}, []))
    monkeypatch.setattr(benchmarks, "machine", machine, raising=False)
    monkeypatch.setattr(serve, "SHAPE", "toy")
    monkeypatch.setattr(serve, "run", fails)
    folders = ["--vectors", str(tmp_path / "vectors.gguf"), "--out", str(tmp_path)]
    with pytest.raises(ServerError):
        serve.main([*folders, "--reply", "8", "--parts", "schema", "--flags=--k-bits 4"])
    saved = Record.load(tmp_path / "serve.json").row("first")
    assert saved == {"reply": 8, "parts": ["schema"], "flags": ["--k-bits", "4"]}


def test_equal_scores_do_not_hide_other_answers():
    ours = harness.Outcome([" a", " b"], 0.5, [[-1.0, -2.0], [-3.0, -1.0]], 0.5)
    others = harness.Outcome([" b", " a"], 0.5, [[-2.0, -1.0], [-1.0, -3.0]], 0.5)
    assert [row["met"] for row in harness.compare(ours, ours).rows] == ["yes"] * 3
    assert [row["met"] for row in harness.compare(ours, others).rows] == ["no"] * 3


@pytest.mark.slow
@needs_llama_cpp
def test_all_parts_run_on_both_servers(toy):
    sizes = {"clients": [2], "schema_clients": [2], "endurance_clients": 2, "endurance_requests": 10}
    plan = serve.Plan(**sizes, flags=["--capacity", "512", "--max-sequences", "2"])
    work = Work(VOCAB_SIZE, prompt_tokens=12, reply_tokens=4, rounds=1)
    *_, targets = serve.run(toy, work, plan, Path(FOLDER))
    _, of_endurance = serve.run_endurance(toy, work, plan)
    measured = {row["figure"]: row["measured"] for row in targets.rows + of_endurance.rows}
    assert (measured["errors"], measured["sequences left"], measured["% dropped"]) == (0, 0, 10)
    assert all(measured[f"times {peer}"] > 0 for peer in ("llama-server", "Model.complete"))
    assert measured["with a schema, times without"] > 0
